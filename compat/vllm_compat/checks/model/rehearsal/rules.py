"""Decide whether a crash in a rehearsal would also happen on the card."""

import re
from dataclasses import dataclass

from vllm_compat.checks import blame
from vllm_compat.core.errors import HarnessError, NoVerdict, Untested
from vllm_compat_worker.protocol import REHEARSAL
from ..engine import crash_rules
from ..engine.trial import Trial
from .attempts import SPLITS, Attempt, Rehearser

# Code that asks where a tensor lies, or what the machine has installed.
ABOUT_THE_MACHINE = re.compile(
    r"\.is_cuda\b(?!\()|\.device\b|\.is_meta\b|is_pinned|data_ptr|cpu_memory|find_spec|\.which\("
)

CHOOSING_KERNELS = (
    "vllm.attention",
    "vllm.v1.attention",
    "vllm.platforms",
    "vllm.config.vllm",
    "vllm.distributed",
    "vllm.model_executor.layers",
    "vllm.model_executor.kernels",
)


@dataclass(kw_only=True)
class RehearsalFailure(crash_rules.TrialFailure):
    rehearser: Rehearser
    attempt: Attempt


def rule_out_others(rehearser: Rehearser, attempt: Attempt) -> None:
    """Raise, unless the release would stop in the same way on the real card."""
    assert attempt.crash is not None
    full = rehearser.full
    trial = Trial(rehearser.worker, full.settings, full.subject, rehearser.options(attempt.set_up))
    failure = RehearsalFailure(
        attempt.crash, REHEARSAL, trial, rehearser=rehearser, attempt=attempt
    )
    blame.apply(NO_VERDICT, failure)


def needs_the_card(failure: blame.Failure) -> NoVerdict | None:
    """It comes from a GPU library, a missing package, or a test of where a tensor lies."""
    crash = failure.crash
    last = crash.frames[-1] if crash.frames else None
    if (
        last is None
        or crash.type.endswith(("NeedsValues", "ImportError", "ModuleNotFoundError"))
        or re.search(r"\bmeta\b|CUDA (error|driver)", crash.message, re.IGNORECASE)
        or last.module.startswith((*blame.GPU_LIBRARIES, "flashinfer", "humming", "bitsandbytes"))
        or ABOUT_THE_MACHINE.search(" ".join([last.code, *last.conditions]))
    ):
        return Untested(f"The rehearsal cannot go on without the card ({crash}); run it on one.")
    return None


def rehearsal_bug(failure: blame.Failure) -> NoVerdict | None:
    """It was raised in the code that describes the card."""
    last = failure.crash.frames[-1]
    if last.module.startswith("vllm_compat_worker.rehearsal") and "func(" not in last.code:
        return HarnessError(f"The rehearsal does not fit this release: {failure.crash}")
    return None


def not_a_refusal(failure: RehearsalFailure) -> NoVerdict | None:
    """vLLM did not raise it on purpose, and it does not go away on a single card."""
    crash, set_up = failure.crash, failure.attempt.set_up
    last = crash.frames[-1]
    is_assertion = crash.type == "AssertionError" and "attention" in last.module
    is_invalid = crash.type.endswith("ValidationError") and failure.passes_through(
        "create_engine_config"
    )
    if is_invalid or (last.package == "vllm" and (crash.deliberate or is_assertion)):
        return None
    if set_up.cards > 1 and failure.attempt.stage in ("model", "weights"):
        if failure.rehearser.attempt(set_up.changed(**dict.fromkeys(SPLITS))).is_sized:
            return None
    return Untested(f"The rehearsal stops, and a real card may not ({crash}); run it on one.")


def needs_a_processor(failure: RehearsalFailure) -> NoVerdict | None:
    """The folder lacks a processor, and it was not raised where vLLM chooses kernels for a card."""
    if failure.crash.frames[-1].module.startswith(CHOOSING_KERNELS):
        return None
    return crash_rules.missing_processor(failure)


OWN = (needs_the_card, rehearsal_bug, needs_a_processor, not_a_refusal)
NO_VERDICT = (
    blame.exhausted_machine,
    crash_rules.remote_code,
    crash_rules.default_config_rejected,
    crash_rules.generated_tokenizer,
    *OWN,
)
