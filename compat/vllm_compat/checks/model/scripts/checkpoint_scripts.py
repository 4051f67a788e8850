"""Reproductions and fixes that work on the user's own files, at full size."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from vllm_compat.checks.downloads import folder_code
from vllm_compat.checks.flags import as_arguments
from vllm_compat.checks.script import Script, literal
from vllm_compat.core import cache
from vllm_compat.core.crash import Crash
from vllm_compat.core.files import digest, write_atomically
from vllm_compat.inputs.models import QUANTIZATION_FILES, WEIGHT_SUFFIXES, Model
from vllm_compat.inputs.weights import Weights
from vllm_compat.runtime.environments.environment import Environment
from vllm_compat.runtime.environments.overlay import Overlay
from ..checkpoint.faults import Fault, Symptom
from ..checkpoint.inspection import Inspection, OnCard, has_quantized_files
from .engine_scripts import overlay_line

DESTINATION = """\
{0} = Path(sys.argv[1] if sys.argv[1:] else Path(__file__).parent, {1!r})
{0}.mkdir(exist_ok=not sys.argv[1:])  # Nothing of yours is written over.
"""
READ = """\
with open({folder} / {file!r}, "rb") as file:
    tensor = read_contents(file, file.name).tensors[{name!r}]
    file.seek({start})
    data = file.read({size})
"""
# For each symptom, what holds for a sound checkpoint.
CONDITIONS = {
    Symptom.UNFILLED: "{place!r} not in load.unfilled()",
    Symptom.UNUSED: "{place!r} not in [name for _, name in load.unused()]",
    Symptom.CUT: "{place!r} not in [name for _, name in load.used_in_part()]",
    Symptom.OVERWRITTEN: "{place!r} not in [lost[1] for lost, _ in load.tracker.overwritten]",
    Symptom.SHADOWED: "{place!r} in load.reads.opened",
    Symptom.CAST: "{place!r} not in load.casts()",
    Symptom.UNSEEN: "load.method",
    Symptom.NOT_SPARED: "{place!r} not in load.quantized_layers()",
    Symptom.EMPTY: "lora_pairs(name for _, name in load.tracker.placed)",
    Symptom.MISFIT: "load.tracker.shape_of({place!r}) == {evidence!r}",
    Symptom.HOLLOW: "load.tracker.has_values({place!r})",
    Symptom.NOT_FINITE: "first_non_finite(data, tensor.dtype) is None",
    Symptom.ZEROS: "any(data)",
    Symptom.NOT_FLOAT: 'tensor.dtype in ("F16", "BF16", "F32", "F64")',
}


def error_of(fault: Fault) -> str:
    """The line with which the fault's reproduction ends."""
    return fault.crash.summary if fault.crash else f"AssertionError: {fault.symptom.value}"


def for_fault(environment: Environment, inspection: Inspection, fault: Fault) -> Script:
    reads_files = fault.stored or fault.symptom is Symptom.DAMAGED
    builder = _Builder(inspection) if reads_files else _builder_for(inspection, fault.is_on_card)
    return builder.script(environment, builder.lay_out() + builder.check(fault), fault.crash)


def laying_out(environment: Environment, inspection: Inspection) -> Script:
    """A script that sets `folder`, to which the caller adds."""
    builder = _Builder(inspection)
    return builder.script(environment, builder.lay_out())


def for_fix(environment: Environment, mended: Inspection, fault: Fault) -> Script:
    """Make the changes that `mended` has, and check for the `fault` again."""
    builder = _builder_for(mended, not (fault.in_adapter or fault.symptom is Symptom.MISREAD))
    code = builder.lay_out()
    if mended.weights and mended.weights.model.repair:
        code += 'print("Now: vllm serve", folder)\n'
    if fault.symptom is Symptom.MISREAD:
        return builder.script(environment, code + builder.compare_settings(mended.config))
    code += builder.load(fault.in_adapter)
    if fault.symptom in (Symptom.UNUSED, Symptom.OVERWRITTEN) or (
        fault.symptom in (Symptom.CAST, Symptom.UNSEEN) and builder.on_card
    ):
        code += builder.assertion(fault)
    if fault.in_adapter:
        return builder.script(environment, f"{code}assert load.tracker.placed\n")
    return builder.script(environment, f"{code}assert load.unfilled() == {mended.unfilled!r}\n")


def for_merge(
    environment: Environment, inspection: Inspection, model_class: str, overlay: Overlay | None
) -> Script:
    model = inspection.model
    assert model.own_adapter is not None
    merging = f"{overlay_line(overlay)}\nnewer(merge_adapter, " if overlay else "merge_adapter("
    trust = ", trust_remote_code=True" if inspection.options.get("trust_remote_code") else ""
    options = {k: v for k, v in inspection.options.items() if "lora" not in k}
    code = (
        f"base = {folder_code(model, with_weights=True)}\nadapter = {folder_code(model.own_adapter, with_weights=True)}\n"
        f"{DESTINATION.format('folder', 'merged')}"
        f"{merging}base, adapter, folder, {model_class!r}, torch_dtype='auto'{trust})\n"
        f"FullSizeLoad(folder, {as_arguments(options)}).run()\n"
        'print("Now: vllm serve", folder)\n'
    )
    return _Builder(inspection).script(environment, code)


def _builder_for(inspection: Inspection, is_on_card: bool) -> "_Builder":
    """A quantized model is loaded as it is for a card, and without its quantization on the CPU."""
    if is_on_card and (terms := inspection.on_card):
        files = Inspection(
            inspection.model, options=terms.options, config=terms.config, weights=terms.weights
        )
        return _Builder(files, terms)
    if has_quantized_files(inspection.model):
        plain = inspection.model.unquantized
        return _Builder(dataclasses.replace(inspection, model=plain, weights=None))
    return _Builder(inspection)


class _Builder:
    def __init__(self, inspection: Inspection, on_card: OnCard | None = None) -> None:
        self.inspection, self.on_card, self.copies = inspection, on_card, dict[str, Path]()

    def script(self, environment: Environment, code: str, ending_in: Crash | None = None) -> Script:
        if self.on_card:
            added = dict(pin.split("==") for pin in self.on_card.pins)
            environment = dataclasses.replace(
                environment,
                packages={**environment.packages, **added},
                later=[*environment.later, *added],
            )
        script = Script.in_environment(environment).add(code.rstrip(), ending_in=ending_in)
        script.copies = self.copies
        script.card = self.on_card.card.description() if self.on_card else None
        return script

    def lay_out(self) -> str:
        """Code that sets `folder`, and any `adapter`."""
        weights, adapter = self.inspection.weights, self.inspection.adapter
        code = self._files("folder", weights) if weights else self._without_weights()
        return code + (self._files("adapter", adapter) if adapter else "")

    def check(self, fault: Fault) -> str:
        folder = "adapter" if fault.in_adapter else "folder"
        if fault.symptom is Symptom.CRASH:
            return self.load(fault.in_adapter)
        if fault.symptom is Symptom.DAMAGED:
            return (
                f'try:\n    with open({folder} / {fault.place!r}, "rb") as file:\n'
                "        read_contents(file, file.name)\nexcept Exception as error:\n"
                f"    raise AssertionError({fault.symptom.value!r}) from error\n"
            )
        if fault.symptom in (Symptom.MISREAD, Symptom.IGNORED_KEY):
            return self.compare_settings(fault.evidence, fault.symptom)
        if fault.stored:
            start, size = fault.evidence or (0, 0)
            place = {"file": fault.stored.file, "name": fault.stored.name}
            code = READ.format(folder=folder, start=start, size=size, **place)
            return code + self.assertion(fault)
        return self.load(fault.in_adapter) + self.assertion(fault)

    def load(self, with_adapter: bool) -> str:
        options = as_arguments(self.inspection.options)
        if self.on_card:
            return (
                f"# vLLM's own loader, for the {self.on_card.card.name}. No kernel runs.\n"
                f"load = CardLoad(folder, {options}).run()\n"
            )
        return (
            "# vLLM's own loader, on the meta device, which needs no memory for the values.\n"
            f"load = FullSizeLoad(folder, {options}).run({'adapter' * with_adapter})\n"
        )

    def assertion(self, fault: Fault) -> str:
        condition = CONDITIONS[fault.symptom].format(place=fault.place, evidence=fault.evidence)
        return f"assert {condition}, {fault.symptom.value!r}\n"

    def compare_settings(self, other: dict[str, Any], symptom: Symptom = Symptom.MISREAD) -> str:
        condition = "not differing" if symptom is Symptom.MISREAD else "differing"
        return f"""\
other = new_folder()
link_files(folder, other, {{"config.json": {literal(other)}}})
options = dict({as_arguments(self.inspection.options)})
built, meant = (FullSizeLoad(one, **options).build().settings() for one in (folder, other))
differing = {{name: (built.get(name), meant[name]) for name in meant if built.get(name) != meant[name]}}
print("as it is, and with the other config:", list(differing.items())[:5])
assert {condition}, {symptom.value!r}
"""

    def _files(self, name: str, weights: Weights) -> str:
        model, written = weights.model, _written_files(weights.model)
        if repair := model.repair:
            changes = {key: value for key, value in vars(repair).items() if value}
            arguments = "".join(f",\n    {key}={literal(value)}" for key, value in changes.items())
            return (
                DESTINATION.format(name, "repaired" if name == "folder" else "repaired-adapter")
                + f"write_repaired({folder_code(model, with_weights=True)}, {name}, "
                f"{literal(weights.own_files)}, {literal(written)}{arguments})\n"
            )
        source = folder_code(model, with_weights=not weights.remote)
        if not (written or weights.remote):
            return f"{name} = {source}\n"
        code = f"{name} = new_folder()\n"
        if weights.remote:
            self.copies[f"{name}-ranges.json"] = weights.remote.record
            code += (
                f'write_fetched_ranges(Path(__file__).with_name("{name}-ranges.json"), {name})\n'
            )
        return f"{code}link_files({source}, {name}, {literal(written)})\n"

    def _without_weights(self) -> str:
        inspection, model = self.inspection, self.inspection.model
        code = "folder = new_folder()\n"
        code += f'(folder / "config.json").write_text(json.dumps({literal(inspection.config)}))\n'
        if model.has_tokenizer:
            quantized = (*QUANTIZATION_FILES, *WEIGHT_SUFFIXES, ".index.json")
            without = f", without={quantized!r}" if model.is_unquantized else ""
            code += f"link_files({folder_code(model, with_weights=False)}, folder, {{}}{without})\n"
        else:
            code += "generate_tokenizer(folder, with_template=False)\n"
            for name in sorted(model.small_files.keys() & set(QUANTIZATION_FILES)):
                content = literal(model.optional_json(name))
                code += f"(folder / {name!r}).write_text(json.dumps({content}))\n"
        if inspection.stand_in:
            tensors = {name: ("F32", shape) for name, shape in inspection.stand_in.shapes.items()}
            kept = cache.section("index") / f"tensors-{digest(tensors)}.json"
            write_atomically(kept, json.dumps(tensors))
            self.copies["tensors.json"] = kept
            code += 'tensors = json.loads(Path(__file__).with_name("tensors.json").read_bytes())\n'
            code += 'write_safetensors(folder / "model.safetensors", tensors)\n'
        return code


def _written_files(model: Model) -> dict[str, Any]:
    """The JSON files that are not as the user saved them."""
    written = {
        name: model.optional_json(name) for name in model.oddly_saved if name.endswith("json")
    }
    written = {name: content for name, content in written.items() if "/" not in name}
    return {**written, model.config_name: model.config} if model.overrides else written
