"""Decide what a crash in a quantized model's load means."""

import dataclasses
from collections.abc import Iterator

from vllm_compat.checks import blame
from vllm_compat.checks.change import Change
from vllm_compat.checks.fault import Fault
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import NoVerdict, Unsupported, Untested
from vllm_compat_worker.protocol import REHEARSAL
from ...blame.card import QUANTIZED_LOAD
from ...checkpoint import file_causes, tensor_causes
from ...checkpoint.faults import Cause, Sign, Symptom, fault_of
from ...checkpoint.full_size import FullSize
from . import causes
from .card_load import CardLoad
from .modules import as_unquantized, module_of

# Where a release reads the config, before it asks about the card.
READING = ("_verify_quantization", "from_config")
# Where it looks up a key that every config of the method must have.
REQUIRING = "get_from_keys"


def our_limit(tried: CardLoad) -> NoVerdict | None:
    """Return why a real card, with real values, may not stop where this load did."""
    crash = tried.load.crash
    assert crash is not None
    if stop := blame.first_match(QUANTIZED_LOAD, blame.Failure(crash, REHEARSAL)):
        return stop
    if tried.load.has_guessed and crash.deliberate and crash.frames[-1].conditions:
        return Untested(
            f"Its loader goes by the values, which only a GPU loads ({crash}); try --real-weights on one."
        )
    return None


def may_be_the_cards(tried: CardLoad) -> bool:
    """Return whether the load may get further for another card."""
    crash = tried.load.crash
    assert crash is not None
    is_reading = any(frame.function in READING for frame in crash.frames[-3:])
    is_reading |= any(frame.package == "transformers" for frame in crash.frames[-1:])
    return tried.load.stage != "weights" and not is_reading and crash.ending != "timeout"


def of_the_files(tried: CardLoad, plain: FullSize) -> Fault[Sign] | None:
    """Find a disagreement within the checkpoint, without which the release gets further."""
    if tried.load.stage == "weights" and (unseen := unseen_quantization(tried)):
        return _fault(tried, unseen)
    for cause in _disagreements(tried, plain):
        if cause.change is None or _helps(tried, cause.change):
            return _fault(tried, cause)
    return None


def of_the_rest(tried: CardLoad, plain: FullSize) -> Fault[Sign]:
    """Return the fault for any other crash. Raises `NoVerdict` unless it is one of this model."""
    load, crash = tried.load, tried.load.crash
    assert crash is not None
    if load.stage != "weights":
        _require_quantization_as_cause(tried, crash)
    for cause in _wrong_options(tried, crash):
        if cause.change and _helps(tried, cause.change):
            return _fault(tried, cause)
    if tried.weights and load.stage == "weights":
        return _fault(tried, _unexplained(tried, plain))
    lacks_key = any(frame.function == REQUIRING for frame in crash.frames[-1:])
    is_declined = load.stage == "engine" or crash.type == "NotImplementedError"
    if crash.is_refusal and is_declined and not lacks_key:
        raise Unsupported(crash.summary, "release-refuses")
    name = tried.settings.name if tried.settings else "quantization"
    advice = "Use the config that the quantizer wrote, or a release that has this scheme."
    sentence = f"vLLM does not accept {name} ({crash})."
    layer = "checkpoint" if lacks_key else "vllm"
    return _fault(tried, Cause(name, sentence, advice=advice, layer=layer))


def _fault(tried: CardLoad, cause: Cause) -> Fault[Sign]:
    consequence = f"vLLM cannot load it for the {tried.card.name}."
    return fault_of(Sign(Symptom.CRASH), cause, consequence, crash=tried.load.crash)


def _helps(tried: CardLoad, change: Change) -> bool:
    return tried.after(change).is_further_than(tried)


def _disagreements(tried: CardLoad, plain: FullSize) -> Iterator[Cause]:
    load, weights, settings = tried.load, tried.weights, tried.settings
    if settings is None or load.stage == "engine":
        return
    if weights is None:
        yield from filter(None, [causes.split_list(settings)])
        return
    if load.stage == "weights":
        found = file_causes.no_tensors(weights) or file_causes.wrong_files(weights, load)
        yield from filter(None, [found])
    if load.method is None:
        return
    modules = tried.modules
    current = load.current and module_of(load.current[1])
    # While it builds, only a list that splits the module makes a mixture matter.
    if current or causes.split_list(settings):
        yield from filter(None, [causes.mixed_schemes(modules, current)])
    first = next((module for module in modules.values() if module.is_quantized), None)
    if cause := causes.wrong_list(settings, modules, [current] if current else []):
        yield cause
        if current and not first:  # An older transformers cannot read a key that is null.
            yield dataclasses.replace(cause, change=None)
    if module := modules.get(current) if current else first:
        yield from filter(None, [causes.wrong_geometry(settings, module, plain.expected)])


def _wrong_options(tried: CardLoad, crash: Crash) -> Iterator[Cause]:
    settings, options = tried.settings, tried.model.options
    if settings and options.get("quantization") and not options.get("load_format"):
        sentence = (
            f"The option quantization={options['quantization']} does not fit {settings.name}."
        )
        yield Cause("quantization", sentence, Change(options={"quantization": None}))
    if any("dtype" in test for frame in crash.frames[-2:] for test in frame.conditions):
        for dtype in ("float16", "bfloat16"):
            sentence = "This release does not run the quantization in the model's dtype."
            yield Cause("dtype", sentence, Change(options={"dtype": dtype}), layer="vllm")


def _require_quantization_as_cause(tried: CardLoad, crash: Crash) -> None:
    """Raise `Untested` if the model stops outside the quantization's code, and also without it."""
    if any("quant" in f"{frame.module} {frame.function}" for frame in crash.frames[-3:]):
        return
    if CardLoad(tried.subject, tried.model.unquantized, tried.card).load.crash:
        lacks_files = not tried.model.has_weights
        step = "name a folder with all its files" if lacks_files else "try another release"
        raise Untested(
            f"The model cannot be built for the {tried.card.name}, "
            f"with or without its quantization ({crash}); {step}."
        )


def _unexplained(tried: CardLoad, plain: FullSize) -> Cause:
    assert tried.weights is not None
    current = tried.load.current and tried.load.current[1]
    view = as_unquantized(tried.weights, plain.expected)
    if (cause := tensor_causes.explain(plain, view, current)) and (
        current is None or current in cause.tensors
    ):
        return cause
    name = current or tried.model.source
    advice = "Use the config that was saved with these weights, or quantize the model again."
    return Cause(name, f"The loader stops at {name}.", advice=advice)


def unseen_quantization(tried: CardLoad) -> Cause | None:
    """Find a quantization that the files state and the release passes over, and what makes it seen."""
    settings, weights = tried.settings, tried.weights
    if settings is None or tried.load.method is not None:
        return None
    if weights and not any(module.is_quantized for module in tried.modules.values()):
        return None
    sentence = (
        f"{settings.name} says that it is quantized, and this release takes no method from it."
    )
    option = Change(options={"quantization": settings.method})
    for change, layer in ((option, "vllm"), (settings.with_method(), "checkpoint")):
        if settings.method and tried.after(change).load.method:
            return Cause(settings.name, sentence, change, layer=layer)
    advice = "Use the config that the quantizer wrote, or a release that reads this format."
    return Cause(settings.name, sentence, advice=advice)
