"""What is wrong with a checkpoint, how it shows, and what may mend it."""

import dataclasses
import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm_compat.core.crash import Crash
from vllm_compat.inputs.models import Model, merged
from vllm_compat.inputs.repairs import Repair
from vllm_compat.inputs.weights import Stored


class Symptom(enum.Enum):
    """How a fault shows. The value is what its reproduction asserts."""

    CRASH = "vLLM cannot load it"
    DAMAGED = "a weight file is damaged or missing"
    UNFILLED = "vLLM starts without a tensor that the model needs"
    UNUSED = "vLLM leaves out a tensor"
    CUT = "vLLM uses only a part of a tensor"
    OVERWRITTEN = "vLLM overwrites a tensor with another"
    SHADOWED = "vLLM passes over a file that transformers loads"
    NOT_FINITE = "a tensor holds NaN or infinity"
    ZEROS = "a tensor holds only zeros"
    NOT_FLOAT = "a weight is quantized, and nothing says how"
    CAST = "vLLM copies a tensor into another type, without a scale"
    UNSEEN = "vLLM builds the model without its quantization"
    NOT_SPARED = "vLLM quantizes a layer that the config leaves in 16 bits"
    MISFIT = "a tensor of the adapter does not fit"
    HOLLOW = "a tensor of the adapter is missing, or has no values"
    EMPTY = "the adapter has no LoRA tensors"
    MISREAD = "vLLM builds another model than the config describes"
    IGNORED_KEY = "vLLM does not read a key of the config"


@dataclass(frozen=True)
class Change:
    summary: str
    config: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    repair: Repair | None = None
    # Whether `config` and `repair` are the adapter's.
    of_adapter: bool = False
    # Options to do without.
    left_out: tuple[str, ...] = ()

    def applied_to(self, model: Model) -> Model:
        kept = {name: value for name, value in model.options.items() if name not in self.left_out}
        model = dataclasses.replace(model, options={**kept, **self.options})
        if self.repair:  # The copy is not written, so its real weights cannot be run.
            model = dataclasses.replace(model, real_weights=False)
        if self.of_adapter and model.own_adapter:
            return dataclasses.replace(model, own_adapter=self._to_files(model.own_adapter))
        return self._to_files(model)

    def _to_files(self, model: Model) -> Model:
        repair = model.repair.then(self.repair) if model.repair and self.repair else self.repair
        overrides = merged(model.overrides, self.config)
        return dataclasses.replace(model, overrides=overrides, repair=repair or model.repair)


@dataclass(frozen=True)
class Cause:
    name: str  # A tensor, a config key or a file.
    sentence: str
    # A change to try, or else advice that cannot be tried.
    change: Change | None = None
    advice: str | None = None
    # The tensors that it explains, by their names in the files.
    tensors: frozenset[str] = frozenset()
    # For an adapter that PEFT can load: merging it into its base may help.
    can_merge: bool = False
    layer: str = "checkpoint"


@dataclass(frozen=True)
class Fault:
    symptom: Symptom
    cause: Cause
    consequence: str
    severity: str = "error"
    crash: Crash | None = None
    in_adapter: bool = False
    # Where the symptom shows: a parameter, file or key by its name, or a tensor in its file.
    place: str | None = None
    stored: Stored | None = None
    # What the reproduction compares with: a span of bytes, a shape or a config.
    evidence: Any = None
    # Whether it shows in a quantized model's load for a described card.
    is_on_card: bool = False

    @property
    def code(self) -> str:
        stops = self.symptom in (Symptom.CRASH, Symptom.DAMAGED)
        return "load.crash" if stops else "load.wrong-result"

    @property
    def message(self) -> str:
        return f"{self.cause.sentence} {self.consequence}".strip()


def some_of(names: Sequence[str], kind: str = "tensor") -> str:
    """Word a list as its first name and a count of the rest."""
    rest = len(names) - 1
    if rest == 0:
        return names[0]
    return f"{names[0]} and {names[1]}" if rest == 1 else f"{names[0]} and {rest} more {kind}s"
