"""The faults of a quantized load that finishes without an error."""

import dataclasses
import re
from collections.abc import Iterator

from ..checkpoint import loading
from ..checkpoint.faults import Cause, Fault, Symptom, some_of
from ..checkpoint.full_size import FullSize, Load
from . import causes
from .attempts import Attempt, Gap
from .modules import Module, as_unquantized, module_of, modules_in, parts_of

UNNOTICED = "vLLM's loader does not notice"


def faults(attempt: Attempt, plain: FullSize, notes: list[str]) -> Iterator[Fault]:
    """`plain` is the unquantized model, which explains the tensors that are not quantized."""
    assert attempt.weights is not None
    if fault := _cast(attempt) or _gap(attempt, plain) or _cut(attempt, plain):
        yield dataclasses.replace(fault, is_on_card=True)
        if fault.severity == "error":
            return
    view = as_unquantized(attempt.weights, plain.expected)
    for fault in loading.silent_faults(plain, view, _plain_part(attempt), notes):
        yield dataclasses.replace(fault, is_on_card=True)


def not_spared(attempt: Attempt) -> Iterator[Fault]:
    """Only the tensors could say whether the ignore list, or the release's reading of it, is right."""
    if (settings := attempt.settings) is None:
        return
    for layer in attempt.load.quantized_layers:
        if listed := list(filter(settings.ignores, parts_of(layer))):
            key, others = settings.ignore_key, [p for p in parts_of(layer) if p not in listed]
            sentence = f"{key} has {listed[0]}" + (f" and not {others[0]}." if others else ".")
            consequence = (
                f"vLLM quantizes {layer} all the same, which is wrong if the list is right."
            )
            advice = "Check the folder with its weights."
            cause = Cause(settings.name_of(key), sentence, advice=advice)
            yield Fault(
                Symptom.NOT_SPARED, cause, consequence, "warning", place=layer, is_on_card=True
            )
            return


def _cast(attempt: Attempt) -> Fault | None:
    """A tensor went into a parameter of another kind, with no scale between them."""
    assert attempt.weights is not None
    assert attempt.settings is not None
    if not (casts := attempt.load.casts):
        return None
    modules, (name, (stored, held)) = modules_in(attempt.weights), next(iter(casts.items()))
    mistaken = list(map(module_of, casts))
    cause = causes.mixed_schemes(modules, mistaken[0])
    cause = cause or causes.wrong_list(attempt.settings, modules, mistaken)
    advice = "Use the config that was saved with these weights."
    cause = cause or Cause(name, f"{attempt.settings.name} does not fit {name}.", advice=advice)
    consequence = f"{UNNOTICED}, and copies the {stored} values of {name} into {held}, unscaled."
    return Fault(Symptom.CAST, cause, consequence, place=name)


def _gap(attempt: Attempt, plain: FullSize) -> Fault | None:
    assert attempt.weights is not None
    real = filter(None, (_unless_optional(gap, plain) for gap in attempt.load.gaps))
    if not (gaps := sorted(real, key=lambda gap: not gap["is_sure"])):
        return None
    place, part = gaps[0]["parameter"], _part(gaps[0])
    same = [gap for gap in gaps if _part(gap) == part]
    if modules := [module for gap in same for module in gap["modules"]]:
        stored = modules_in(attempt.weights)
        part = _scales_of_blocks(stored.get(modules[0])) or part
        cause = causes.mixed_schemes(stored, modules[0]) or causes.lacking_part(modules, part)
    else:
        names = some_of([gap["parameter"] for gap in same], "parameter")
        sentence = f"The checkpoint does not fill {names}."
        cause = Cause(place, sentence, advice="Export the checkpoint again.")
    if gaps[0]["is_sure"]:
        consequence = f"{UNNOTICED}, and leaves {place} without its values."
        return Fault(Symptom.UNFILLED, cause, consequence, place=place)
    consequence = "That is right only if the kernels can do without, and nothing here can tell."
    return Fault(Symptom.UNFILLED, cause, consequence, "warning", place=place)


def _unless_optional(gap: Gap, plain: FullSize) -> Gap | None:
    """Some methods give every layer a bias of zeros, whether or not the model has one."""
    if _part(gap) != "bias" or not gap["modules"]:
        return gap
    if plain.expected is None:
        return {**gap, "is_sure": None}
    start = f"{gap['modules'][0]}."
    has_bias = any(n.startswith(start) and n.endswith("bias") for n in plain.expected.shapes)
    return {**gap, "is_sure": True} if has_bias else None


def _part(gap: Gap) -> str:
    """A parameter's last name, as a checkpoint has it."""
    part = re.sub(r"^w\d+_", "", gap["parameter"].rpartition(".")[2])
    return "weight.absmax" if part == "quant_state" else part


def _scales_of_blocks(module: Module | None) -> str | None:
    """MXFP4's tensors have other names than the parameters that they fill."""
    parts = module.parts if module else {}
    wanted = (part.replace("_blocks", "_scales") for part in parts)
    return next((part for part in wanted if part not in parts), None)


def _cut(attempt: Attempt, plain: FullSize) -> Fault | None:
    assert attempt.weights is not None
    assert attempt.settings is not None
    modules = modules_in(attempt.weights)
    for _, name in attempt.load.used_in_part:
        module = modules.get(module_of(name))
        if module and module.is_quantized:
            consequence = f"{UNNOTICED}, and uses only a part of {name}."
            cause = causes.wrong_geometry(attempt.settings, module, plain.expected)
            severity = "error" if cause else "warning"
            return Fault(Symptom.CUT, cause or Cause(name, ""), consequence, severity, place=name)
    return None


def _plain_part(attempt: Attempt) -> Load:
    """The load, as far as it is about tensors that the unquantized model has too."""
    assert attempt.weights is not None
    load, modules = attempt.load, modules_in(attempt.weights)

    def is_plain(source: tuple[str, str]) -> bool:
        module = modules.get(module_of(source[1]))
        return not (source[1].endswith("_scale") or (module and module.is_quantized))

    left_out = {
        tuple(s) for s in load.unused if not (is_plain(s) or s[1].endswith((".weight", ".bias")))
    }
    gaps = {gap["parameter"] for gap in load.gaps}
    return dataclasses.replace(
        load,
        unfilled=[name for name in load.unfilled if name not in gaps],
        read=[source for source in load.read if tuple(source) not in left_out],
        unused=[source for source in load.unused if tuple(source) not in left_out],
        used_in_part=list(filter(is_plain, load.used_in_part)),
        overwritten=[pair for pair in load.overwritten if is_plain(pair[0])],
    )
