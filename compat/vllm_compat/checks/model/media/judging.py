"""Decide what a model's images and audio add to the verdict on its text."""

import re

from vllm_compat.checks import blame
from vllm_compat.checks.fix import Fix
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import NoUsableGpu, Untested
from vllm_compat.core.results import Finding, Outcome
from vllm_compat_worker import protocol
from ..engine.crash_rules import TrialFailure, our_option_refused, remote_code, slow_real_weights
from ..engine.model_folder import ModelFolder
from ..engine.trial import Trial
from ..scripts.engine_scripts import MISMATCH
from . import attempt as attempts
from . import causes, scripts
from .attempt import Attempt
from .causes import Cause
from .comparing import NAMES, Comparison, compare, miscounted

NAME_A_CHECKPOINT = "name a checkpoint that has its processor and tokenizer"
TRY_BY_HAND = "try another release, or compare them yourself"
ANOTHER_RELEASE = (
    "Try another release, or serve only text: set limit_mm_per_prompt to 0 for these media."
)
NO_VERDICT = (*blame.RULES, remote_code, slow_real_weights, our_option_refused)


def judge(trial: Trial, outcome: Outcome) -> None:
    """Add to a passing outcome."""
    subject = trial.subject
    most = attempts.allowed_items(subject)
    if most and subject.model_class:
        with trial.reference_job() as job:
            taken = job.call(protocol.media_taken(subject.model_class, list(most)))
        most = {kind: most[kind] for kind in taken}
    for kind, count in most.items():
        if not count:
            _say_not_compared(subject, kind, "the options switch that input off", outcome)
        elif subject.model.kind != "generate":
            _say_not_compared(subject, kind, "only generative models are sent any", outcome)
        elif outcome.status != "fail":
            try:
                _judge_kind(trial, kind, count, outcome)
            except NoUsableGpu:
                raise
            except Untested as stop:
                _say_not_compared(subject, kind, str(stop), outcome)
                if subject.has_own_processor and outcome.status == "pass":
                    outcome.status = "untested"
    if outcome.status == "pass" and subject.settings.get("is_encoder_decoder"):
        if "audio" in outcome.covered:
            outcome.covered.insert(0, "arithmetic")
        elif subject.model.kind == "generate":
            outcome.status = "untested"


def _say_not_compared(subject: ModelFolder, kind: str, why: str, outcome: Outcome) -> None:
    what = "images were" if kind == "image" else "audio was"
    why = why.removesuffix(".")
    note = f"{what} not compared: {why[0].lower()}{why[1:]}"
    subject.notes += [] if note in subject.notes else [note]
    outcome.reason += f" {note[0].upper()}{note[1:]}."


def _judge_kind(trial: Trial, kind: str, count: int, outcome: Outcome) -> None:
    """Raises `Untested`."""
    subject, most = trial.subject, {kind: count}
    if subject.no_reference:
        raise Untested(f"{subject.no_reference}; {TRY_BY_HAND}")
    if subject.no_processor:
        raise Untested(f"no processor could be made ({subject.no_processor}); {NAME_A_CHECKPOINT}")
    with attempts.copy_of(trial, []) as attempt:
        try:
            attempts.run(attempt, most)
        except Crash as crash:
            attempt.trial.hide_folder(crash)
            _judge_without_prompts(trial, most, crash, outcome)
            return
        subject.notes += [note for note in attempt.notes if note not in subject.notes]
        if attempt.crash:
            _judge_crash(trial, attempt, most, attempt.crash, outcome)
            return
        try:
            result = compare(attempt, attempt.answers)
        except Crash as crash:
            attempt.trial.hide_folder(crash)
            _judge_refusal(trial, attempt, most, crash, outcome)
        else:
            _judge_answers(trial, attempt, most, result, outcome)


def _no_answer(subject: ModelFolder, crash: Crash) -> Untested:
    blame.rule_out_own_trouble(crash)
    if subject.has_own_processor:
        return Untested(f"transformers gives no answer ({crash}); {TRY_BY_HAND}")
    return Untested(
        f"transformers gives no answer with the generated processor ({crash}); {NAME_A_CHECKPOINT}"
    )


def _judge_without_prompts(
    trial: Trial, most: dict[str, int], crash: Crash, outcome: Outcome
) -> None:
    """transformers' processor fails by itself, and vLLM may fill in what the files leave out."""
    if trial.subject.has_own_processor and (cause := causes.unreadable_processor(trial)):
        with attempts.copy_of(trial, []) as attempt:  # Some engines open it only when they must.
            attempts.run_blindly(attempt, next(iter(most)))
            if attempt.crash and attempt.crash.type == crash.type:
                _judge_crash(trial, attempt, most, attempt.crash, outcome, cause)
                return
    cause = causes.misfit(trial, most) if trial.subject.has_own_processor else None
    if cause is None:
        raise _no_answer(trial.subject, crash)
    with attempts.copy_of(trial, cause.mends) as mended, attempts.copy_of(trial, []) as attempt:
        with trial.reference_job() as job:
            attempts.prepare(mended, job, most)
        attempt.requests, attempt.trial.options = mended.requests, mended.trial.options
        with trial.worker.job(trial.settings.timeout) as job:
            attempts.send(attempt, job)
        if attempt.crash:
            _judge_crash(trial, attempt, most, attempt.crash, outcome, cause)
        else:
            _judge_misfit(trial, attempt, cause, crash, outcome)


def _judge_crash(
    trial: Trial,
    attempt: Attempt,
    most: dict[str, int],
    crash: Crash,
    outcome: Outcome,
    cause: Cause | None = None,
) -> None:
    subject, name = trial.subject, NAMES[next(iter(most))]
    blame.apply(NO_VERDICT, TrialFailure(crash, trial.worker.device, attempt.trial))
    context = attempt.trial.options["max_model_len"]
    if crash.is_refusal and attempt.failing and re.search(rf"\b{context}\b", crash.message):
        raise Untested(f"vLLM's prompt does not fit the context ({crash}); raise max_model_len")
    if crash.type in ("ImportError", "ModuleNotFoundError"):
        raise Untested(f"vLLM needs a further package ({crash}); add it, and use --python")
    if not subject.has_own_processor:
        raise Untested(f"vLLM stops with the generated processor ({crash}); {NAME_A_CHECKPOINT}")
    what = f"The engine runs text, then fails on {name}"
    if cause := cause or causes.misfit(trial, most):
        finding = crash.as_finding("load.crash", "error", cause.layer, f"{what}: {cause.why}.")
        finding.name, fix = cause.name, cause.fix
    elif not attempt.failing:
        raise Untested(f"the engine does not start with room for any ({crash}); {TRY_BY_HAND}")
    else:
        try:
            attempt.ask_reference(attempt.reference_call([]))
        except Crash as refusal:
            raise _no_answer(subject, refusal) from None
        layer, why, advice = _whose_crash(attempt)
        finding = crash.as_finding("load.crash", "error", layer, f"{what}{why}.")
        fix = Fix(advice, None, None, None)
    causes.report(finding, scripts.for_crash(trial, attempt, crash), fix, outcome)


def _whose_crash(attempt: Attempt) -> tuple[str, str, str]:
    """The layer, the end of the finding's sentence, and advice."""
    request = attempt.failing[0]
    if request["is_chat"] and not request["is_templated"]:
        advice = "Copy the chat template from the model that this one was made from."
        return "checkpoint", " in a chat: its template has no place for them", advice
    where = " in a chat" if request["is_chat"] else ""
    return "vllm", f"{where}, although transformers takes the same", ANOTHER_RELEASE


def _judge_refusal(
    trial: Trial, attempt: Attempt, most: dict[str, int], crash: Crash, outcome: Outcome
) -> None:
    """vLLM answers, and transformers does not."""
    cause = causes.misfit(trial, most) if trial.subject.has_own_processor else None
    if cause is None:
        raise _no_answer(trial.subject, crash)
    _judge_misfit(trial, attempt, cause, crash, outcome)


def _judge_misfit(
    trial: Trial, attempt: Attempt, cause: Cause, refusal: Crash, outcome: Outcome
) -> None:
    """vLLM answers from files that do not fit each other. The mended ones have the right answer."""
    with causes.mended(trial, attempt, cause) as mended:
        try:
            result = compare(mended, attempt.answers)
        except Crash as crash:
            raise _no_answer(trial.subject, crash) from None
    name, why = NAMES[attempt.requests[0]["kind"]], cause.why
    if result.agrees:
        message = f"transformers refuses {name}: {why}. This release answers all the same."
        script, error = scripts.for_refusal(trial, attempt, refusal), refusal.summary
        _say_agreed(trial, attempt, result, outcome)
    else:
        message = f"With {name}, {result.difference}: {why}."
        script, error = scripts.for_comparison(trial, attempt, result, mended), MISMATCH
    # A wrong id marks other tokens as the image for whatever trains or runs the model.
    severity = "warning" if result.agrees and not cause.is_token else "error"
    texts = {"message": message, "error": error, "name": cause.name}
    identity = trial.subject.model.source, why
    finding = Finding.of("load.wrong-result", identity, severity, cause.layer, **texts)
    causes.report(finding, script, cause.fix, outcome)


def _judge_answers(
    trial: Trial, attempt: Attempt, most: dict[str, int], result: Comparison, outcome: Outcome
) -> None:
    if result.agrees:
        _say_agreed(trial, attempt, result, outcome)
        return
    subject, request = trial.subject, attempt.requests[result.worst]
    name = NAMES[request["kind"]]
    # With this mended, the same processor gives the right answers, so it is not the processor's.
    cause = causes.unstated_default(trial, attempt, most)
    if cause and subject.model.folder is None:
        outcome.covered.append(name)
        outcome.reason += f" With {name} they agree too."
        subject.notes.append(f"for {name}, the default config was given transformers' {cause.name}")
        return
    if cause:
        texts = {"message": f"With {name}, {result.difference}: {cause.why}.", "error": MISMATCH}
        identity = subject.model.source, cause.why
        finding = Finding.of("load.wrong-result", identity, "error", cause.layer, **texts)
        finding.name = cause.name
        outcome.covered.append(name)
        causes.report(finding, scripts.for_comparison(trial, attempt, result), cause.fix, outcome)
        return
    if not subject.has_own_processor:
        outcome.status = "untested"  # It may be a real fault.
        raise Untested(
            f"{result.difference}, which may come from the generated processor; {NAME_A_CHECKPOINT}"
        )
    if trial.gpu is None and any(one["sees_ahead"] for one in result.expected):
        if not miscounted(result.expected):
            raise Untested(
                f"{result.difference}, which may be because the CPU's attention does not let an "
                "image's tokens see each other; use a GPU"
            )
    architecture, where = subject.model.architecture, " in a chat" if request["is_chat"] else ""
    message = f"For {architecture} with {name}{where}, {result.difference}."
    texts = {"message": message, "error": MISMATCH}
    finding = Finding.of("load.wrong-result", (architecture, name), "error", "vllm", **texts)
    outcome.covered.append(name)
    fix = Fix(ANOTHER_RELEASE, None, None, None)
    causes.report(finding, scripts.for_comparison(trial, attempt, result), fix, outcome)


def _say_agreed(trial: Trial, attempt: Attempt, result: Comparison, outcome: Outcome) -> None:
    name, notes = NAMES[attempt.requests[0]["kind"]], trial.subject.notes
    outcome.covered.append(name)
    outcome.reason += f" With {name}, log-probabilities are within {result.gap:.0e}."
    found = []
    if result.is_causal:
        outcome.reason += " That is if an image's tokens see only earlier ones."
        found.append(
            "on this device the release lets an image's tokens see only earlier ones, where "
            "transformers lets them see each other; images were compared in the release's way"
        )
    for answer, expected in zip(result.answers, result.expected, strict=True):
        theirs, ours = len(answer["prompt"]), len(expected["prompt"])
        if abs(theirs - ours) > 1:  # One is a start token, which templates and callers both add.
            found.append(
                f"around the same placeholders, vLLM's prompt has {theirs} tokens and "
                f"transformers' has {ours}; both models were given vLLM's"
            )
            break
    notes += [note for note in found if note not in notes]
