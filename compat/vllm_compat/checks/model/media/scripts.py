"""Reproductions that send media. Each makes the calls that its attempt made."""

from vllm_compat.checks.script import Script, assertion, literal
from vllm_compat.core.crash import Crash
from vllm_compat_worker import protocol
from vllm_compat_worker.protocol import LLM, MediaRequest
from ..engine.options import SAMPLING
from ..engine.trial import Trial
from ..scripts.engine_scripts import MISMATCH, starting, with_model
from .attempt import Attempt
from .comparing import Comparison


def for_start(trial: Trial, crash: Crash) -> Script:
    script = with_model(trial, own_tokenizer=True)
    return script.add(*starting(script, trial), ending_in=crash)


def for_crash(trial: Trial, attempt: Attempt, crash: Crash) -> Script:
    script = _with_copy(trial, attempt)
    lines = starting(script, attempt.trial) + _send(script, [attempt.failing])
    return script.add(*lines, ending_in=crash)


def for_comparison(
    trial: Trial, attempt: Attempt, result: Comparison, mended: Attempt | None = None
) -> Script:
    """With `mended`, transformers reads the files after those changes."""
    script = _with_copy(trial, attempt)
    script.add(*starting(script, attempt.trial), *_send(script, attempt.batches))
    if mended:
        script.add(script.call(protocol.mend_misfits(trial.subject.folder, mended.mends)))
    return script.add(
        _expect(script, attempt, result.is_causal),
        'print("placeholders of transformers and vLLM:", [e["placeholders"] for e in expected])',
        'print("largest difference:", gap := max(e["gap"] for e in expected))',
        assertion(f"gap <= {result.allowed}", MISMATCH),
    )


def for_refusal(trial: Trial, attempt: Attempt, crash: Crash) -> Script:
    """vLLM answers, and transformers then turns the same files down."""
    script = _with_copy(trial, attempt)
    script.add(*starting(script, attempt.trial), *_send(script, attempt.batches))
    return script.add(_expect(script, attempt, False), ending_in=crash)


def _with_copy(trial: Trial, attempt: Attempt) -> Script:
    script = with_model(trial, own_tokenizer=True)
    script.places[attempt.trial.subject.folder] = "folder"
    return script.add(script.call(attempt.mend_call()) if attempt.mends else "")


def _send(script: Script, batches: list[list[MediaRequest]]) -> list[str]:
    sending = script.call(protocol.send_media(LLM, [], SAMPLING), requests="batch")
    return [
        f"batches, answers = {literal(batches)}, []",
        f"for batch in filter(None, batches):\n    answers += {sending}",
    ]


def _expect(script: Script, attempt: Attempt, is_causal: bool) -> str:
    call = attempt.reference_call([], is_causal=is_causal)
    via = "newer" if attempt.trial.subject.overlay else ""
    names = {"requests": "sum(batches, [])", "answers": "answers"}
    return f"expected = {script.call(call, show=False, via=via, **names)}"
