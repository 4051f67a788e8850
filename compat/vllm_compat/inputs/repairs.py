"""How a repaired copy of a checkpoint differs from the original."""

from __future__ import annotations

from dataclasses import dataclass

from vllm_compat_worker.weights.names import Rule


@dataclass(frozen=True)
class Repair:
    """The tensors to rename, drop or merge in a copy, which gets a fresh index and no other files."""

    renames: tuple[Rule, ...] = ()
    # Names as they are after the renames.
    dropped: tuple[str, ...] = ()
    # With a scale, LoRA tensors are multiplied out and added to their layers.
    lora_scale: float | None = None

    def then(self, other: Repair) -> Repair:
        return Repair(
            self.renames + other.renames,
            self.dropped + other.dropped,
            self.lora_scale or other.lora_scale,
        )
