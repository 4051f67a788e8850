"""Reproductions and fixes that work on the user's own files, at full size."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_compat.checks.fault import Fault
from vllm_compat.checks.flags import as_arguments
from vllm_compat.checks.script import Script, folder_code, literal
from vllm_compat.core import cache
from vllm_compat.core.crash import Crash
from vllm_compat.core.files import digest, write_atomically
from vllm_compat.inputs.models import QUANTIZATION_FILES, WEIGHT_SUFFIXES, Model
from vllm_compat.inputs.weights import Weights
from vllm_compat.runtime.cards import NamedCard
from vllm_compat.runtime.environments.environment import Environment
from .faults import Sign, Symptom
from .full_size import Expected, Load, changed_files

# What a fix calls the folder that its script writes.
REPAIRED = "repaired"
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
COMPARE_SETTINGS = """\
other = new_folder()
link_files(folder, other, {{"config.json": {other}}})
options = dict({options})
built, meant = (FullSizeLoad(one, **options).build().settings() for one in (folder, other))
differing = {{name: (built.get(name), meant[name]) for name in meant if built.get(name) != meant[name]}}
print("as it is, and with the other config:", list(differing.items())[:5])
assert {condition}, {error!r}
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
    Symptom.MISFIT: "load.tracker.shape_of({place!r}) == {expected!r}",
    Symptom.HOLLOW: "load.tracker.has_values({place!r})",
    Symptom.NOT_FINITE: "first_non_finite(data, tensor.dtype) is None",
    Symptom.ZEROS: "any(data)",
    Symptom.NOT_FLOAT: 'tensor.dtype in ("F16", "BF16", "F32", "F64")',
}


@dataclass(frozen=True)
class Layout:
    """The files and options of one full-size load, for scripts that repeat it."""

    environment: Environment
    model: Model
    weights: Weights | None
    adapter: Weights | None = None
    # The full-size config, which a script writes where the model has no weights.
    config: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    # The tensors that stand in for a base without weights, under an adapter.
    stand_in: Expected | None = None
    # The card for which it is loaded, and the further packages that this needs.
    card: NamedCard | None = None
    pins: tuple[str, ...] = ()

    def reproducing(self, fault: Fault[Sign], of_adapter: bool = False) -> Fault[Sign]:
        """Return the fault with its reproduction, and with the files that have it in its cause."""
        owner = self.adapter.model if of_adapter and self.adapter else self.model
        script = self.script(self._check(fault.evidence, of_adapter), fault.crash)
        cause = owner.source, owner.overrides, owner.options.get("revision"), fault.cause
        return dataclasses.replace(fault, cause=cause, script=script)

    def repeating(self, load: Load, with_adapter: bool = False) -> Script:
        """Return a script that makes any repairs, and requires the load to end as it did here."""
        code = 'print("Now: vllm serve", folder)\n' if self.model.repair else ""
        code += self._load(with_adapter)
        if with_adapter:
            code += "assert load.tracker.placed\n"
        elif self.weights:
            code += f"assert load.unfilled() == {load.unfilled!r}\n"
        if with_adapter or self.weights:
            lost = len(load.unused), len(load.overwritten)
            code += f"assert (len(load.unused()), len(load.tracker.overwritten)) == {lost}\n"
        return self.script(code)

    def script(self, code: str = "", ending_in: Crash | None = None) -> Script:
        """Return a script that sets `folder` and any `adapter`, and then runs `code`."""
        added, installed = dict(pin.split("==") for pin in self.pins), self.environment
        environment = dataclasses.replace(
            installed, packages={**installed.packages, **added}, later=[*installed.later, *added]
        )
        script = Script.in_environment(environment)
        script.card = self.card.description() if self.card else None
        start = self.setting("folder", script.copies)
        start += _with_weights("adapter", self.adapter, script.copies) if self.adapter else ""
        return script.add(f"{start}{code}".rstrip(), ending_in=ending_in)

    def setting(self, name: str, copies: dict[str, Path]) -> str:
        """Return code that sets the variable `name` to the model's folder."""
        if self.weights:
            return _with_weights(name, self.weights, copies)
        return self._without_weights(name, copies)

    def _check(self, sign: Sign, of_adapter: bool) -> str:
        """Return code that fails for as long as the symptom shows."""
        folder, symptom = "adapter" if of_adapter else "folder", sign.symptom
        if symptom is Symptom.CRASH:
            return self._load(of_adapter)
        if symptom is Symptom.DAMAGED:
            return (
                f'try:\n    with open({folder} / {sign.place!r}, "rb") as file:\n'
                "        read_contents(file, file.name)\nexcept Exception as error:\n"
                f"    raise AssertionError({symptom.value!r}) from error\n"
            )
        if symptom in (Symptom.MISREAD, Symptom.IGNORED_KEY):
            return COMPARE_SETTINGS.format(
                other=literal(sign.expected),
                options=as_arguments(self.options),
                condition="not differing" if symptom is Symptom.MISREAD else "differing",
                error=symptom.value,
            )
        condition = CONDITIONS[symptom].format(place=sign.place, expected=sign.expected)
        if stored := sign.stored:
            start, size = sign.expected or (0, 0)
            code = READ.format(
                folder=folder, start=start, size=size, file=stored.file, name=stored.name
            )
        else:
            code = self._load(of_adapter)
        return f"{code}assert {condition}, {symptom.value!r}\n"

    def _load(self, with_adapter: bool) -> str:
        options = as_arguments(self.options)
        if self.card:
            return (
                f"# vLLM's own loader, for the {self.card.name}. No kernel runs.\n"
                f"load = CardLoad(folder, {options}).run()\n"
            )
        return (
            "# vLLM's own loader, on the meta device, which needs no memory for the values.\n"
            f"load = FullSizeLoad(folder, {options}).run({'adapter' * with_adapter})\n"
        )

    def _without_weights(self, folder: str, copies: dict[str, Path]) -> str:
        model, code = self.model, f"{folder} = new_folder()\n"
        code += f'({folder} / "config.json").write_text(json.dumps({literal(self.config)}))\n'
        if model.has_tokenizer:
            quantized = (*QUANTIZATION_FILES, *WEIGHT_SUFFIXES, ".index.json")
            without = f", without={quantized!r}" if model.is_unquantized else ""
            others = {
                name: text for name, text in changed_files(model).items() if name != "config.json"
            }
            source = folder_code(model, with_weights=False)
            code += f"link_files({source}, {folder}, {literal(others)}{without})\n"
        else:
            code += f"generate_tokenizer({folder}, with_template=False)\n"
            for name in sorted(filter(_is_read_beside_config, model.small_files)):
                content = literal(model.optional_json(name))
                code += f"({folder} / {name!r}).write_text(json.dumps({content}))\n"
        if self.stand_in:
            tensors = {name: ("F32", shape) for name, shape in self.stand_in.shapes.items()}
            copies["tensors.json"] = cache.section("index") / f"tensors-{digest(tensors)}.json"
            write_atomically(copies["tensors.json"], json.dumps(tensors))
            code += 'tensors = json.loads((BESIDE / "tensors.json").read_bytes())\n'
            code += 'write_safetensors(folder / "model.safetensors", tensors)\n'
        return code


def _is_read_beside_config(name: str) -> bool:
    return name in QUANTIZATION_FILES or name.endswith("processor_config.json")


def writing_small_copy(script: Script, model: Model) -> Script:
    """Return a script that first writes the model with its changed small files, ready to serve."""
    copy = dataclasses.replace(script, body="", texts=dict(script.texts))
    source = folder_code(model, with_weights=model.has_weights)
    return copy.add(
        DESTINATION.format("repaired", REPAIRED).rstrip(),
        f"link_files({source}, repaired, {copy.edits(changed_files(model))})",
        script.body.rstrip(),
        'print("Now: vllm serve", repaired)',
    )


def _with_weights(name: str, weights: Weights, copies: dict[str, Path]) -> str:
    """Return code that sets the variable `name` to a folder of these weights."""
    model, written = weights.model, changed_files(weights.model)
    if repair := model.repair:
        changes = {key: value for key, value in vars(repair).items() if value}
        arguments = "".join(f",\n    {key}={literal(value)}" for key, value in changes.items())
        return (
            DESTINATION.format(name, REPAIRED if name == "folder" else f"{REPAIRED}-adapter")
            + f"write_repaired({folder_code(model, with_weights=True)}, {name}, "
            f"{literal(weights.own_files)}, {literal(written)}{arguments})\n"
        )
    source = folder_code(model, with_weights=not weights.remote)
    if not (written or weights.remote):
        return f"{name} = {source}\n"
    code = f"{name} = new_folder()\n"
    if weights.remote:
        copies[f"{name}-ranges.json"] = weights.remote.record
        code += f'write_fetched_ranges(BESIDE / "{name}-ranges.json", {name})\n'
    return f"{code}link_files({source}, {name}, {literal(written)})\n"
