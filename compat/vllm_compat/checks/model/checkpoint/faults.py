"""What is wrong with a checkpoint, how it shows, and what may mend it."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm_compat.checks.change import Change
from vllm_compat.checks.fault import Fault
from vllm_compat.core.crash import Crash
from vllm_compat.inputs.weights import Stored

MERGE = Change("Merge the adapter into its base.", merges=True)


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
class Cause:
    """What in the files brings a symptom about."""

    name: str  # A tensor, a config key or a file.
    sentence: str
    # A change to try, or else advice that cannot be tried.
    change: Change | None = None
    advice: str | None = None
    # The tensors that it explains, by their names in the files.
    tensors: frozenset[str] = frozenset()
    layer: str = "checkpoint"


@dataclass(frozen=True)
class Sign:
    """Where a symptom shows, for its reproduction."""

    symptom: Symptom
    # A parameter, file or key by its name, or else a tensor in its file.
    place: str | None = None
    stored: Stored | None = None
    # What the reproduction compares with: a span of bytes, a shape or a config.
    expected: Any = None


def fault_of(
    sign: Sign, cause: Cause, consequence: str, severity: str = "error", crash: Crash | None = None
) -> Fault[Sign]:
    """Return the fault of a checkpoint's files. `Layout.reproducing` adds its script."""
    stops = sign.symptom in (Symptom.CRASH, Symptom.DAMAGED)
    return Fault(
        "load.crash" if stops else "load.wrong-result",
        (sign.symptom.name, cause.name, crash and crash.cause),
        f"{cause.sentence} {consequence}".strip(),
        severity,
        cause.layer,
        cause.name,
        crash,
        error=None if crash else f"AssertionError: {sign.symptom.value}",
        advice=cause.change.description if cause.change and not cause.advice else cause.advice,
        changes=[cause.change] if cause.change and severity == "error" else [],
        rule="checkpoint-files",
        evidence=sign,
    )


def some_of(names: Sequence[str], kind: str = "tensor") -> str:
    """Word a list as its first name and a count of the rest."""
    rest = len(names) - 1
    if rest == 0:
        return names[0]
    return f"{names[0]} and {names[1]}" if rest == 1 else f"{names[0]} and {rest} more {kind}s"
