"""Judge the user's LoRA adapter on its base, at full size."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_compat.inputs.adapters import PEFT_PREFIX, max_rank_for, rank_and_alpha
from vllm_compat.inputs.repairs import Repair
from vllm_compat.inputs.weights import Shapes, Weights
from vllm_compat_worker.weights.names import LORA, lora_pairs
from . import file_causes, renames, tensor_causes
from .faults import Cause, Change, Fault, Symptom, some_of
from .full_size import FullSize, Load

WRONG = "vLLM accepts it all the same, and answers wrongly."
MERGE = "Merge the adapter into its base, and serve the result."
# Settings that releases have refused. They only word the message.
FEATURES = ("use_dora", "modules_to_save", "lora_bias", "trainable_token_indices")


class AdapterLoad:
    def __init__(self, full: FullSize, folder: Path, base: Weights | None, own: Weights) -> None:
        """`folder` has the base. Without weights of its own, that has the expected tensors."""
        self.full, self.base, self.own = full, base, own
        self.config, self.pairs = own.model.config, lora_pairs(own.tensors)
        self._folders = folder, full.stage(own)
        self.load: Load = full.load(*self._folders)

    @property
    def has_run(self) -> bool:
        crash = self.load.crash
        return crash is None or (self.load.stage == "adapter" and not self.full.is_our_limit(crash))

    def faults(self) -> Iterator[Fault]:
        fault = self._crash() if self.load.crash else self._silent()
        if fault and self.has_run:
            yield dataclasses.replace(fault, in_adapter=True)

    def _crash(self) -> Fault:
        own = self.own
        misfit = self._misfit()
        cause = (
            file_causes.damage(own)
            or file_causes.no_tensors(own)
            or self._other_method()
            or tensor_causes.emptied(own.shapes)
            or (misfit and misfit.cause)
            or self._rank_limit()
            or self._other_names()
            or self._refused()
        )
        return Fault(Symptom.CRASH, cause, "vLLM cannot load the adapter.", crash=self.load.crash)

    def _silent(self) -> Fault | None:
        ignored = "vLLM accepts it all the same, and the base model answers."
        if not self.pairs:
            cause = file_causes.no_tensors(self.own) or self._other_method() or self._refused()
            return Fault(Symptom.EMPTY, cause, ignored)
        if unused := [name for _, name in self.load.unused if self._matters(name)]:
            if self.load.used:
                ignored = f"vLLM accepts it all the same, and leaves out {some_of(unused)}."
            cause = self._other_names() or self._no_place(unused)
            return Fault(Symptom.UNUSED, cause, ignored, place=unused[0])
        return self._misfit()

    @property
    def _base_shapes(self) -> Shapes:
        if self.base:
            return self.base.shapes
        return self.full.expected.shapes if self.full.expected else {}

    def _matters(self, name: str) -> bool:
        """Not so for a pair that was never trained, or a plain copy of the base's own tensor."""
        stored = self.own.tensors.get(name)
        if stored is None:
            return False
        if match := LORA.fullmatch(name):
            halves = self.pairs.get(match["module"], {}).values()
            return not halves or all(any(self.own.samples(self.own.tensors[n])) for n in halves)
        plain = name.removeprefix(PEFT_PREFIX).replace(".base_layer.", ".")
        if self.base and plain not in self.base.tensors and self.full.expected:
            plain = self.full.expected.tied.get(plain, plain)
        original = self.base.tensors.get(plain) if self.base else None
        return not (self.base and original and self.own.are_alike(stored, original, self.base))

    def _misfit(self) -> Fault | None:
        """vLLM pads an adapter that is too small, and scales it by what its config says."""
        shapes, base = self.own.shapes, self._base_shapes
        for module, pair in self.pairs.items():
            if len(pair) < 2:
                (name,) = pair.values()
                other = ("_B" if "A" in pair else "_A").join(name.rsplit(f"_{min(pair)}", 1))
                cause = Cause(other, f"The adapter has {name}, and lacks its other half.")
                return Fault(Symptom.HOLLOW, cause, WRONG, place=other)
            first, second = shapes[pair["A"]], shapes[pair["B"]]
            if empty := tensor_causes.emptied({name: shapes[name] for name in pair.values()}):
                return Fault(Symptom.HOLLOW, empty, WRONG, place=empty.name)
            weight = base.get(f"{module.removeprefix(PEFT_PREFIX)}.weight")
            if not (weight and len(weight) == len(first) == len(second) == 2):
                continue
            # Embeddings and GPT-2's layers are stored transposed.
            is_transposed = "embedding" in pair["A"] or self.config.get("fan_in_fan_out")
            height, width = weight[::-1] if is_transposed else weight
            rank, _ = rank_and_alpha(self.config, module)
            for name, wanted in ((pair["A"], [rank, width]), (pair["B"], [height, rank])):
                if shapes[name] != wanted:
                    if (first[1], second[0]) == (width, height):
                        cause = self._other_rank(name, first[0], rank)
                    else:
                        cause = self._other_base(name, wanted)
                    return Fault(Symptom.MISFIT, cause, WRONG, place=name, evidence=wanted)
        return None

    def _other_rank(self, name: str, rank: int, stated: int) -> Cause:
        sentence = f"{name} has rank {rank}, and adapter_config.json says r {stated}."
        advice = "Use the adapter_config.json that was saved with these tensors."
        return Cause(name, sentence, advice=advice)

    def _other_base(self, name: str, wanted: list[int]) -> Cause:
        sentence = (
            f"{name} has the shape {self.own.shapes[name]}, and this base calls for {wanted}; "
            "the adapter was trained on another model, or on resized embeddings."
        )
        return Cause(name, sentence, advice=self._own_base_advice)

    @property
    def _own_base_advice(self) -> str:
        named = self.config.get("base_model_name_or_path")
        return "Serve it on the model that it was trained on" + (f", {named}." if named else ".")

    def _other_method(self) -> Cause | None:
        method = self.config.get("peft_type")
        if method in (None, "LORA"):
            return None
        sentence = f"The adapter's peft_type is {method}, and vLLM serves only LoRA."
        return Cause("peft_type", sentence, advice=f"{MERGE} Not every method can be merged.")

    def _rank_limit(self) -> Cause | None:
        shapes = self.own.shapes
        rank = max((shapes[p["A"]][0] for p in self.pairs.values() if shapes[p["A"]]), default=0)
        options: dict[str, Any] = {
            "max_lora_rank": max_rank_for(max(rank, self.config.get("r") or 0))
        }
        again, crash = self.full.load(*self._folders, **options), self.load.crash
        if again.crash and crash and again.crash.cause == crash.cause:
            return None
        sentence = f"The adapter has rank {rank}, which is more than max_lora_rank allows."
        change = Change(f"Pass max_lora_rank={options['max_lora_rank']}.", options=options)
        return Cause("max_lora_rank", sentence, change)

    def _other_names(self) -> Cause | None:
        modules = [name.removesuffix(".weight") for name in self._base_shapes]
        own = {module.removeprefix(PEFT_PREFIX): module for module in self.pairs}
        matched = renames.match_names(
            [f"{m}.weight" for m in own], [f"{m}.weight" for m in modules]
        )
        mapping = {}
        for short, module in own.items():
            right = matched.get(f"{short}.weight", f"{short}.weight").removesuffix(".weight")
            for half, name in self.pairs[module].items():
                ending = f"embedding_{half}" if ".lora_embedding_" in name else f"{half}.weight"
                if name != (wanted := f"{PEFT_PREFIX}{right}.lora_{ending}"):
                    mapping[name] = wanted
        if not mapping:
            return None
        old, new = next(iter(mapping.items()))
        sentence = f"The adapter has {old} where this base needs {new}"
        sentence += f"; {who} leaves such names." if (who := renames.blame_for(mapping)) else "."
        repair = Repair(renames.rules_for(mapping, self.own.tensors))
        return Cause(old, sentence, Change("Rename its tensors.", repair=repair, of_adapter=True))

    def _no_place(self, unused: list[str]) -> Cause:
        match = LORA.fullmatch(unused[0])
        module = match["module"].removeprefix(PEFT_PREFIX) if match else None
        tied = self.full.expected.tied if self.full.expected else {}
        if module and f"{module}.weight" not in {*self._base_shapes, *tied}:
            sentence = f"The adapter changes {module}, which this base does not have."
            return Cause(unused[0], sentence, advice=self._own_base_advice)
        sentence = f"The adapter has {unused[0]}, which this release does not apply."
        return Cause(unused[0], sentence, advice=MERGE, can_merge=True, layer="vllm")

    def _refused(self) -> Cause:
        used = [key for key in FEATURES if self.config.get(key)]
        used += ["bias"] if self.config.get("bias") not in (None, "none") else []
        if used:
            sentence = f"The adapter was trained with {' and '.join(used)}."
            return Cause(used[0], sentence, advice=MERGE, can_merge=True, layer="vllm")
        if others := [name for name in self.own.tensors if not LORA.fullmatch(name)]:
            sentence = f"The adapter holds {some_of(others)} beside its LoRA tensors."
            if any(map(self._matters, others)):
                return Cause(others[0], sentence, advice=MERGE, can_merge=True)
            summary = f"Leave out {some_of(others)}, which the base has too."
            change = Change(summary, repair=Repair(dropped=tuple(others)), of_adapter=True)
            return Cause(others[0], sentence, change)
        if absent := [
            key for key in ("r", "lora_alpha", "target_modules") if key not in self.config
        ]:
            return Cause(absent[0], f"adapter_config.json lacks {absent[0]}.", advice="Add it.")
        cause = self._no_place(
            [name for pair in self.pairs.values() for name in pair.values()][-1:]
        )
        if cause.can_merge:
            name = self.load.current[1] if self.load.current else "target_modules"
            return dataclasses.replace(cause, name=name, sentence="The release turns it down.")
        return cause
