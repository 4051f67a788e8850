"""The faults of a quantized load that finishes without an error."""

import dataclasses
import re
from collections.abc import Iterator

from vllm_compat.checks.fault import Fault
from ...answers import Note
from ...checkpoint import load_faults
from ...checkpoint.faults import Cause, Sign, Symptom, fault_of, some_of
from ...checkpoint.full_size import FullSize, Load
from . import causes
from .card_load import CardLoad, Unfilled
from .modules import Module, as_unquantized, module_of, parts_of

UNNOTICED = "vLLM's loader does not notice"


def faults(tried: CardLoad, plain: FullSize) -> Iterator[Fault[Sign] | Note]:
    """Yield the load's faults. `plain` is the unquantized model, which explains the other tensors."""
    assert tried.weights is not None
    if fault := _cast(tried) or _unfilled(tried, plain) or _cut(tried, plain):
        yield fault
        if fault.is_error:
            return
    view = as_unquantized(tried.weights, plain.expected)
    yield from load_faults.silent_faults(plain, view, _plain_part(tried))


def not_spared(tried: CardLoad) -> Iterator[Fault[Sign]]:
    """Warn of a layer that is quantized in spite of the ignore list. Only tensors could say more."""
    if (settings := tried.settings) is None:
        return
    for layer in tried.load.quantized_layers:
        if listed := list(filter(settings.ignores, parts_of(layer))):
            key, others = settings.ignore_key, [p for p in parts_of(layer) if p not in listed]
            sentence = f"{key} has {listed[0]}" + (f" and not {others[0]}." if others else ".")
            consequence = (
                f"vLLM quantizes {layer} all the same, which is wrong if the list is right."
            )
            advice = "Check the folder with its weights."
            cause = Cause(settings.name_of(key), sentence, advice=advice)
            yield fault_of(Sign(Symptom.NOT_SPARED, layer), cause, consequence, "warning")
            return


def _cast(tried: CardLoad) -> Fault[Sign] | None:
    """Find a tensor that went into a parameter of another kind, with no scale between them."""
    assert tried.settings is not None
    if not (casts := tried.load.casts):
        return None
    modules, (name, (stored, held)) = tried.modules, next(iter(casts.items()))
    mistaken = list(map(module_of, casts))
    cause = causes.mixed_schemes(modules, mistaken[0])
    cause = cause or causes.wrong_list(tried.settings, modules, mistaken)
    advice = "Use the config that was saved with these weights."
    cause = cause or Cause(name, f"{tried.settings.name} does not fit {name}.", advice=advice)
    consequence = f"{UNNOTICED}, and copies the {stored} values of {name} into {held}, unscaled."
    return fault_of(Sign(Symptom.CAST, name), cause, consequence)


def _unfilled(tried: CardLoad, plain: FullSize) -> Fault[Sign] | None:
    real = filter(None, (_unless_optional(gap, plain) for gap in tried.load.gaps))
    if not (gaps := sorted(real, key=lambda gap: not gap["is_sure"])):
        return None
    place, part = gaps[0]["parameter"], _part(gaps[0])
    same = [gap for gap in gaps if _part(gap) == part]
    if modules := [module for gap in same for module in gap["modules"]]:
        part = _scales_of_blocks(tried.modules.get(modules[0])) or part
        cause = causes.mixed_schemes(tried.modules, modules[0]) or causes.lacking_part(
            modules, part
        )
    else:
        names = some_of([gap["parameter"] for gap in same], "parameter")
        sentence = f"The checkpoint does not fill {names}."
        cause = Cause(place, sentence, advice="Export the checkpoint again.")
    if gaps[0]["is_sure"]:
        consequence = f"{UNNOTICED}, and leaves {place} without its values."
        return fault_of(Sign(Symptom.UNFILLED, place), cause, consequence)
    consequence = "That is right only if the kernels can do without, and nothing here can tell."
    return fault_of(Sign(Symptom.UNFILLED, place), cause, consequence, "warning")


def _unless_optional(gap: Unfilled, plain: FullSize) -> Unfilled | None:
    """Return `gap`, unless it is the bias of zeros that some methods give to every layer."""
    if _part(gap) != "bias" or not gap["modules"]:
        return gap
    if plain.expected is None:
        return {**gap, "is_sure": None}
    start = f"{gap['modules'][0]}."
    has_bias = any(n.startswith(start) and n.endswith("bias") for n in plain.expected.shapes)
    return {**gap, "is_sure": True} if has_bias else None


def _part(gap: Unfilled) -> str:
    """Return a parameter's last name, as a checkpoint has it."""
    part = re.sub(r"^w\d+_", "", gap["parameter"].rpartition(".")[2])
    return "weight.absmax" if part == "quant_state" else part


def _scales_of_blocks(module: Module | None) -> str | None:
    """Return the scales that MXFP4's blocks lack. They are named otherwise than their parameters."""
    parts = module.parts if module else {}
    wanted = (part.replace("_blocks", "_scales") for part in parts)
    return next((part for part in wanted if part not in parts), None)


def _cut(tried: CardLoad, plain: FullSize) -> Fault[Sign] | None:
    assert tried.settings is not None
    for _, name in tried.load.used_in_part:
        module = tried.modules.get(module_of(name))
        if module and module.is_quantized:
            consequence = f"{UNNOTICED}, and uses only a part of {name}."
            cause = causes.wrong_geometry(tried.settings, module, plain.expected)
            severity = "error" if cause else "warning"
            return fault_of(
                Sign(Symptom.CUT, name), cause or Cause(name, ""), consequence, severity
            )
    return None


def _plain_part(tried: CardLoad) -> Load:
    """Return the load, as far as it is about tensors that the unquantized model has too."""
    load, modules = tried.load, tried.modules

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
