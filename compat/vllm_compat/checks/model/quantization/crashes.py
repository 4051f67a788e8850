"""Decide what a crash in a quantized model's load means."""

import dataclasses
from collections.abc import Iterator

from vllm_compat.checks import blame
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import HarnessError, NoVerdict, Unsupported, Untested
from vllm_compat_worker.protocol import REHEARSAL
from ..checkpoint import file_causes, tensor_causes
from ..checkpoint.faults import Cause, Change, Fault, Symptom
from ..checkpoint.full_size import FullSize
from ..rehearsal import rules
from . import causes
from .attempts import Attempt
from .modules import as_unquantized, module_of, modules_in
from .unseen import unseen_quantization

# Where a release reads the config, before it asks about the card.
READING = ("_verify_quantization", "from_config")
# Where it looks up a key that every config of the method must have.
REQUIRING = "get_from_keys"
READERS = (
    *("vllm", "vllm_compat_worker", "torch", "transformers", "huggingface_hub", "safetensors"),
    *("compressed_tensors", "pydantic"),
)


def own_bug(failure: blame.Failure) -> NoVerdict | None:
    """It was raised in the code that watches a quantized load."""
    last = failure.crash.frames[-1]
    if last.module == "vllm_compat_worker.weights.quantized":
        return HarnessError(f"The worker does not fit this release: {failure.crash}")
    return None


def foreign_library(failure: blame.Failure) -> NoVerdict | None:
    """It was raised in a library that takes no part in reading a checkpoint."""
    last = failure.crash.frames[-1]
    if last.package not in READERS and "-packages/" in last.file:
        return Untested(
            f"A library stops the load, and may not on a GPU ({failure.crash}); run it on one."
        )
    return None


OWN = (own_bug, foreign_library)


def rule_out_our_limits(attempt: Attempt) -> None:
    """Raise if a real card, with real values, may not stop there."""
    crash = attempt.load.crash
    assert crash is not None
    if crash.ending == "timeout":
        raise Untested(f"Its load gave {crash.message}; try a longer --timeout.")
    of_rehearsals = blame.exhausted_machine, rules.needs_the_card, rules.rehearsal_bug
    blame.apply((*of_rehearsals, *OWN), blame.Failure(crash, REHEARSAL))
    last = crash.frames[-1]
    if attempt.load.has_guessed and crash.deliberate and last.conditions:
        raise Untested(
            f"Its loader goes by the values, which only a GPU loads ({crash}); try --real-weights on one."
        )


def may_be_the_cards(attempt: Attempt) -> bool:
    crash = attempt.load.crash
    assert crash is not None
    is_reading = any(frame.function in READING for frame in crash.frames[-3:])
    is_reading |= any(frame.package == "transformers" for frame in crash.frames[-1:])
    return attempt.load.stage != "weights" and not is_reading and crash.ending != "timeout"


def of_the_files(attempt: Attempt, plain: FullSize) -> Fault | None:
    """A disagreement within the checkpoint, without which the release gets further."""
    if attempt.load.stage == "weights" and (unseen := unseen_quantization(attempt)):
        return _fault(attempt, unseen)
    for cause in _disagreements(attempt, plain):
        if cause.change is None or _helps(attempt, cause.change):
            return _fault(attempt, cause)
    return None


def of_the_rest(attempt: Attempt, plain: FullSize) -> Fault:
    """Raises `NoVerdict` unless the crash is a failure of this quantized model."""
    load, crash = attempt.load, attempt.load.crash
    assert crash is not None
    if load.stage != "weights":
        _require_quantization_as_cause(attempt, crash)
    for cause in _wrong_options(attempt, crash):
        if cause.change and _helps(attempt, cause.change):
            return _fault(attempt, cause)
    if attempt.weights and load.stage == "weights":
        return _fault(attempt, _unexplained(attempt, plain))
    lacks_key = any(frame.function == REQUIRING for frame in crash.frames[-1:])
    is_declined = load.stage == "engine" or crash.type == "NotImplementedError"
    if crash.is_refusal and is_declined and not lacks_key:
        raise Unsupported(crash.summary, "release-refuses")
    name = attempt.settings.name if attempt.settings else "quantization"
    advice = "Use the config that the quantizer wrote, or a release that has this scheme."
    sentence = f"vLLM does not accept {name} ({crash})."
    layer = "checkpoint" if lacks_key else "vllm"
    return _fault(attempt, Cause(name, sentence, advice=advice, layer=layer))


def _fault(attempt: Attempt, cause: Cause) -> Fault:
    consequence = f"vLLM cannot load it for the {attempt.card.name}."
    return Fault(Symptom.CRASH, cause, consequence, crash=attempt.load.crash, is_on_card=True)


def _helps(attempt: Attempt, change: Change) -> bool:
    return attempt.of(change.applied_to(attempt.model)).is_further_than(attempt)


def _disagreements(attempt: Attempt, plain: FullSize) -> Iterator[Cause]:
    load, weights, settings = attempt.load, attempt.weights, attempt.settings
    assert load.crash is not None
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
    modules = modules_in(weights)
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


def _wrong_options(attempt: Attempt, crash: Crash) -> Iterator[Cause]:
    settings, options = attempt.settings, attempt.model.options
    if settings and options.get("quantization") and not options.get("load_format"):
        sentence = (
            f"The option quantization={options['quantization']} does not fit {settings.name}."
        )
        change = Change("Leave out quantization.", left_out=("quantization",))
        yield Cause("quantization", sentence, change)
    if "dtype" in crash.message:
        for dtype in ("float16", "bfloat16"):
            sentence = "This release does not run the quantization in the model's dtype."
            change = Change(f"Pass dtype={dtype!r}.", options={"dtype": dtype})
            yield Cause("dtype", sentence, change, layer="vllm")


def _require_quantization_as_cause(attempt: Attempt, crash: Crash) -> None:
    """The control is the same model without its quantization, which some models cannot spare."""
    if any("quant" in f"{frame.module} {frame.function}" for frame in crash.frames[-3:]):
        return
    if attempt.of(attempt.model.unquantized).load.crash:
        lacks_files = not attempt.model.has_weights
        step = "name a folder with all its files" if lacks_files else "try another release"
        raise Untested(
            f"The model cannot be built for the {attempt.card.name}, "
            f"with or without its quantization ({crash}); {step}."
        )


def _unexplained(attempt: Attempt, plain: FullSize) -> Cause:
    assert attempt.weights is not None
    current = attempt.load.current and attempt.load.current[1]
    view = as_unquantized(attempt.weights, plain.expected)
    if (cause := tensor_causes.explain(plain, view, current)) and (
        current is None or current in cause.tensors
    ):
        return cause
    name = current or attempt.model.source
    advice = "Use the config that was saved with these weights, or quantize the model again."
    return Cause(name, f"The loader stops at {name}.", advice=advice)
