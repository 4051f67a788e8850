"""The release loads the user's LoRA adapter on its base at full size, and uses all of it."""

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path

from vllm_compat.checks import blame
from vllm_compat.checks.change import Change
from vllm_compat.checks.fault import Fault
from vllm_compat.core.errors import Untested
from vllm_compat.inputs.adapters import PEFT_PREFIX, max_rank_for, rank_and_alpha
from vllm_compat.inputs.repairs import Repair
from vllm_compat.inputs.weights import Shapes, Weights
from vllm_compat_worker.weights.names import LORA, lora_pairs
from ..answers import Answer, Gap, Held
from ..checkpoint import file_causes, renames, tensor_causes
from ..checkpoint.faults import MERGE, Cause, Sign, Symptom, fault_of, some_of
from ..checkpoint.full_size import FullSize, Load
from ..stage import Stage, Subject

WRONG = "vLLM accepts it all the same, and answers wrongly."
MERGE_IT = "Merge the adapter into its base, and serve the result."
# Settings that releases have refused. They only word the message.
FEATURES = ("use_dora", "modules_to_save", "lora_bias", "trainable_token_indices")


def run(subject: Subject) -> Iterator[Answer]:
    """Its evidence is the `Load`, if that finished."""
    if subject.adapter is None:
        yield Gap("The adapter has no tensors, so a random one with its settings was tried.")
        return
    full, layout = subject.full, subject.layout
    # Where the base has no 16-bit weights, the tensors that its config calls for stand in.
    base = full.stage(layout.weights) if layout.weights else full.ideal_folder
    if base is None:
        raise Untested("The adapter's own tensors could not be loaded: its base has no weights.")
    layout = dataclasses.replace(layout, stand_in=None if layout.weights else full.expected)
    loading = AdapterLoad(full, base, layout.weights, subject.adapter)
    load = loading.load
    if not loading.has_run:
        raise Untested(
            f"The adapter's own tensors could not be loaded at full size ({load.crash})."
        )
    if fault := loading.crash_fault() if load.crash else loading.silent_fault():
        yield layout.reproducing(fault, of_adapter=True)
    if not load.crash:
        yield Held(script=layout.repeating(load, with_adapter=True), evidence=load)


class AdapterLoad:
    """One load of an adapter, and the causes of what went wrong in it."""

    def __init__(
        self, full: FullSize, folder: Path, base: Weights | None, adapter: Weights
    ) -> None:
        self.full, self.base, self.adapter = full, base, adapter
        self.config, self.pairs = adapter.model.config, lora_pairs(adapter.tensors)
        self._folders = folder, full.stage(adapter)
        self.load: Load = full.load(*self._folders)

    @property
    def has_run(self) -> bool:
        """Whether the load says anything about the adapter."""
        crash = self.load.crash
        if crash is None or blame.lacks_lora(crash):
            return True
        return self.load.stage == "adapter" and not self.full.is_our_limit(crash)

    def crash_fault(self) -> Fault[Sign]:
        adapter, misfit = self.adapter, self._misfit()
        cause = (
            file_causes.damage(adapter)
            or file_causes.no_tensors(adapter)
            or self._other_method()
            or tensor_causes.emptied(adapter.shapes)
            or (misfit and misfit[1])
            or self._other_family()
            or self._oddly_saved()
            or self._rank_limit()
            or self._other_names()
            or self._absent_module(self.pairs)
            or self._no_lora()
            or self._refused()
        )
        consequence = "vLLM cannot load the adapter."
        return fault_of(Sign(Symptom.CRASH), cause, consequence, crash=self.load.crash)

    def silent_fault(self) -> Fault[Sign] | None:
        ignored = "vLLM accepts it all the same, and the base model answers."
        if not self.pairs:
            cause = file_causes.no_tensors(self.adapter) or self._other_method() or self._refused()
            return fault_of(Sign(Symptom.EMPTY), cause, ignored)
        if foreign := self._other_family():
            return fault_of(Sign(Symptom.EMPTY), foreign, ignored)
        if unused := [name for _, name in self.load.unused if self._matters(name)]:
            if self.load.used:
                ignored = f"vLLM accepts it all the same, and leaves out {some_of(unused)}."
            cause = self._other_names() or self._no_place(unused)
            return fault_of(Sign(Symptom.UNUSED, unused[0]), cause, ignored)
        return fault_of(*misfit, WRONG) if (misfit := self._misfit()) else None

    @property
    def _base_shapes(self) -> Shapes:
        if self.base:
            return self.base.shapes
        return self.full.expected.shapes if self.full.expected else {}

    def _matters(self, name: str) -> bool:
        """Return False for a pair that was never trained, and for a plain copy of the base's tensor."""
        stored = self.adapter.tensors.get(name)
        if stored is None:
            return False
        if match := LORA.fullmatch(name):
            halves = self.pairs.get(match["module"], {}).values()
            return not halves or all(
                any(self.adapter.samples(self.adapter.tensors[n])) for n in halves
            )
        plain = name.removeprefix(PEFT_PREFIX).replace(".base_layer.", ".")
        if self.base and plain not in self.base.tensors and self.full.expected:
            plain = self.full.expected.tied.get(plain, plain)
        original = self.base.tensors.get(plain) if self.base else None
        return not (self.base and original and self.adapter.are_alike(stored, original, self.base))

    def _misfit(self) -> tuple[Sign, Cause] | None:
        """Find a tensor that lacks its other half, or does not have the shape that is called for.

        vLLM does not notice: it pads an adapter that is too small, and scales it by its config.
        """
        shapes, base = self.adapter.shapes, self._base_shapes
        for module, pair in self.pairs.items():
            if len(pair) < 2:
                (name,) = pair.values()
                other = ("_B" if "A" in pair else "_A").join(name.rsplit(f"_{min(pair)}", 1))
                cause = Cause(other, f"The adapter has {name}, and lacks its other half.")
                return Sign(Symptom.HOLLOW, other), cause
            first, second = shapes[pair["A"]], shapes[pair["B"]]
            if empty := tensor_causes.emptied({name: shapes[name] for name in pair.values()}):
                return Sign(Symptom.HOLLOW, empty.name), empty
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
                    return Sign(Symptom.MISFIT, name, expected=wanted), cause
        return None

    def _other_rank(self, name: str, rank: int, stated: int) -> Cause:
        sentence = f"{name} has rank {rank}, and adapter_config.json says r {stated}."
        advice = "Use the adapter_config.json that was saved with these tensors."
        return Cause(name, sentence, advice=advice)

    def _other_base(self, name: str, wanted: list[int]) -> Cause:
        sentence = (
            f"{name} has the shape {self.adapter.shapes[name]}, and this base calls for {wanted}; "
            "the adapter was trained on another model, or on resized embeddings."
        )
        return Cause(name, sentence, advice=self._right_base_advice)

    @property
    def _right_base_advice(self) -> str:
        named = self.config.get("base_model_name_or_path")
        return "Serve it on the model that it was trained on" + (f", {named}." if named else ".")

    def _other_family(self) -> Cause | None:
        """Find that the base has none of the modules that the adapter changes, by any spelling."""
        ours = {f"{module.rpartition('.')[2]}.weight" for module in self.pairs}
        is_known = any(name.endswith(tuple(ours)) for name in self._base_shapes)
        is_applied = self.load.used and not self.load.crash
        return None if is_known or is_applied else self._absent_module(self.pairs)

    def _absent_module(self, modules: Iterable[str]) -> Cause | None:
        known = {*self._base_shapes, *(self.full.expected.tied if self.full.expected else ())}
        for module in modules:
            if f"{(name := module.removeprefix(PEFT_PREFIX))}.weight" not in known:
                sentence = f"The adapter changes {name}, which this base does not have."
                return Cause(
                    min(self.pairs[module].values()), sentence, advice=self._right_base_advice
                )
        return None

    def _no_lora(self) -> Cause | None:
        if not (self.load.crash and blame.lacks_lora(self.load.crash)):
            return None
        sentence = f"This release has no LoRA for {self.full.model.architecture}."
        return Cause("enable_lora", sentence, MERGE, MERGE_IT, layer="vllm")

    def _oddly_saved(self) -> Cause | None:
        name = self.adapter.model.config_name
        if name not in self.adapter.model.oddly_saved or self.adapter.model.is_resaved:
            return None
        summary = f"Save {name} as UTF-8 without a byte order mark."
        change = Change(summary, resaves=True, of_adapter=True)
        return Cause(name, f"{name} has a byte order mark, or is not in UTF-8.", change)

    def _other_method(self) -> Cause | None:
        method = self.config.get("peft_type")
        if method in (None, "LORA"):
            return None
        sentence = f"The adapter's peft_type is {method}, and vLLM serves only LoRA."
        return Cause("peft_type", sentence, advice=f"{MERGE_IT} Not every method can be merged.")

    def _rank_limit(self) -> Cause | None:
        shapes = self.adapter.shapes
        rank = max((shapes[p["A"]][0] for p in self.pairs.values() if shapes[p["A"]]), default=0)
        limit = max_rank_for(max(rank, self.config.get("r") or 0))
        again, crash = self.full.load(*self._folders, max_lora_rank=limit), self.load.crash
        if again.crash and crash and again.crash.cause == crash.cause:
            return None
        sentence = f"The adapter has rank {rank}, which is more than max_lora_rank allows."
        return Cause("max_lora_rank", sentence, Change(options={"max_lora_rank": limit}))

    def _other_names(self) -> Cause | None:
        modules = [name.removesuffix(".weight") for name in self._base_shapes]
        changed = {module.removeprefix(PEFT_PREFIX): module for module in self.pairs}
        matched = renames.match_names(
            [f"{m}.weight" for m in changed], [f"{m}.weight" for m in modules]
        )
        mapping = {}
        for short, module in changed.items():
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
        repair = Repair(renames.rules_for(mapping, self.adapter.tensors))
        return Cause(old, sentence, Change("Rename its tensors.", repair=repair, of_adapter=True))

    def _no_place(self, unused: list[str]) -> Cause:
        if (match := LORA.fullmatch(unused[0])) and match["module"] in self.pairs:
            if cause := self._absent_module([match["module"]]):
                return cause
        sentence = f"The adapter has {unused[0]}, which this release does not apply."
        return Cause(unused[0], sentence, MERGE, MERGE_IT, layer="vllm")

    def _refused(self) -> Cause:
        used = [key for key in FEATURES if self.config.get(key)]
        used += ["bias"] if self.config.get("bias") not in (None, "none") else []
        if used:
            sentence = f"The adapter was trained with {' and '.join(used)}."
            return Cause(used[0], sentence, MERGE, MERGE_IT, layer="vllm")
        if others := [name for name in self.adapter.tensors if not LORA.fullmatch(name)]:
            sentence = f"The adapter holds {some_of(others)} beside its LoRA tensors."
            if any(map(self._matters, others)):
                return Cause(others[0], sentence, MERGE, MERGE_IT)
            summary = f"Leave out {some_of(others)}, which the base has too."
            change = Change(summary, repair=Repair(dropped=tuple(others)), of_adapter=True)
            return Cause(others[0], sentence, change)
        if absent := [
            key for key in ("r", "lora_alpha", "target_modules") if key not in self.config
        ]:
            return Cause(absent[0], f"adapter_config.json lacks {absent[0]}.", advice="Add it.")
        name = self.load.current[1] if self.load.current else "target_modules"
        return Cause(name, "The release turns it down.", MERGE, MERGE_IT, layer="vllm")


STAGE = Stage("adapter-load", run, applies=lambda subject: subject.model.own_adapter is not None)
