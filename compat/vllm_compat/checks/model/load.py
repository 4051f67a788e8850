"""The engine starts, and a generative model's log-probabilities agree with transformers."""

import dataclasses
import json
from typing import Any

from vllm_compat.checks import blame
from vllm_compat.checks.fix import Fix
from vllm_compat.checks.script import Script
from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Untested
from vllm_compat.core.results import Finding, Outcome
from vllm_compat.inputs.models import Model
from vllm_compat.matrix.cells import Cell
from vllm_compat_worker.comparing import generation_gap
from . import long_context, partial
from .engine.crash_rules import find_layer, rule_out_others
from .engine.stray_tokens import StrayTokens
from .engine.tolerances import tolerance
from .engine.trial import NO_REFERENCE, MissingTensor, Trial, trial_of
from .media import causes as media_causes
from .media import judging as media
from .scripts import engine_scripts


def run(cell: Cell, workspace: Workspace) -> Outcome:
    assert cell.model is not None
    trial = trial_of(workspace, cell.model)
    outcome = _judge(trial, workspace)
    if trial.stray and outcome.status == "pass":
        _judge_stray_token(trial.stray, trial, outcome)
    for judge in (long_context.judge, media.judge):
        if outcome.status == "pass":
            judge(trial, outcome)
    outcome.details["notes"] = list(trial.subject.notes)
    return outcome


def _judge(trial: Trial, workspace: Workspace) -> Outcome:
    if trial.start_crash:
        return crashed(
            "load.crash", "The engine does not start", trial.start_crash, trial, workspace
        )
    if trial.subject.model.kind != "generate":
        return Outcome("pass", "The engine starts.")
    if trial.subject.settings.get("is_encoder_decoder"):
        if "audio" in trial.subject.media:
            return Outcome("pass", "The engine starts.")  # Its only input is yet to be sent.
        raise Untested(
            "The engine starts, but its results are compared only where the encoder takes audio; "
            "compare them with transformers' yourself."
        )
    if trial.request_crash:
        return crashed(
            "load.crash",
            "The engine starts, then fails to generate",
            trial.request_crash,
            trial,
            workspace,
        )
    try:
        return partial.or_what_held(trial, lambda: compare(trial)[0])
    except MissingTensor as lack:
        return runs_without_a_tensor("load.wrong-result", lack, trial)


def _judge_stray_token(stray: StrayTokens, trial: Trial, outcome: Outcome) -> None:
    if why := trial.subject.no_reference:
        raise Untested(f"The engine runs, but nothing checks its results: {why}. {NO_REFERENCE}")
    if trial.reference_crash(trial.outputs_call([{"prompt": [stray.number]}])) is None:
        return  # The model has further rows, or another table, for it.
    others = f", like {stray.count - 1} more," if stray.count > 1 else ""
    message = (
        f"The tokenizer's {stray.text!r} has id {stray.number}, which{others} is past the "
        f"{stray.rows} rows of the embeddings; tokens were probably added without resizing them."
    )
    severity = "error" if stray.is_needed else "warning"
    if stray.crash:
        blame.rule_out_own_trouble(stray.crash)
        message += " A prompt that holds it fails."
        finding = stray.crash.as_finding("load.crash", severity, "checkpoint", message)
    else:
        message += " vLLM accepts it, and answers from a row that was never trained."
        texts = {"message": message, "error": engine_scripts.NO_EMBEDDING}
        finding = Finding.of("load.wrong-result", message, severity, "checkpoint", **texts)
    finding.name = "vocab_size"
    engine_scripts.for_stray_token(trial, stray.crash).attach(finding, outcome)
    advice = (
        "Use the tokenizer that the model was trained with, or call "
        "resize_token_embeddings(len(tokenizer)) and train the new rows."
    )
    Fix(advice, None, None, None).attach(finding, outcome)
    outcome.add(finding)


def runs_without_a_tensor(code: str, lack: MissingTensor, trial: Trial) -> Outcome:
    message = f"{lack} vLLM starts all the same, and answers with values that were never trained."
    error = engine_scripts.MISSING_TENSOR
    finding = Finding.of(code, str(lack), "error", "checkpoint", message=message, error=error)
    outcome = Outcome("fail", message, [finding])
    engine_scripts.for_missing_tensor(trial).attach(finding, outcome)
    return outcome


def crashed(code: str, what: str, crash: Crash, trial: Trial, workspace: Workspace) -> Outcome:
    if workspace.broken_by:  # A model that the release's own pins run fails too.
        trial.hide_folder(crash)
        blame.rule_out_own_trouble(crash)
    else:
        rule_out_others(trial, crash)
        if explained := media_causes.of_crash(trial, crash, what):
            return explained
    rule, (layer, why) = find_layer(trial, crash, workspace.broken_by)
    finding = crash.as_finding(code, "error", layer, f"{what}{why}.")
    if layer == "checkpoint" and crash.involves_tokenizer and not _is_damaged(trial.subject.model):
        finding.details["tokenizer"] = "possibly too new"
    outcome = Outcome("fail", f"{what}: {crash}", [finding], details={"blame": rule})
    engine_scripts.for_crash(trial, crash).attach(finding, outcome)
    return outcome


def _is_damaged(model: Model) -> bool:
    """Whether no version of transformers could read its tokenizer."""
    if not (path := model.small_files.get("tokenizer.json")):
        return False
    try:
        return not isinstance(json.loads(path.read_text("utf-8")).get("model", {}), dict)
    except (ValueError, AttributeError, RecursionError):
        return True


def compare(trial: Trial) -> tuple[Outcome, Script]:
    """Hold the log-probabilities against transformers. Return the verdict and its script."""

    def compute(dtype: str) -> list[Any]:
        return trial.ask_reference(trial.log_probabilities_call(dtype))

    expected = compute("float32")
    gap = generation_gap(trial.answers, expected)
    allowed = tolerance(trial.options["dtype"], expected, compute)
    script = engine_scripts.for_log_probabilities(trial, allowed)
    model, source = trial.subject.model, trial.reference_name
    if gap <= allowed:
        reason = f"Log-probabilities are within {gap:.0e} of {source}."
        return Outcome("pass", reason, covered=["arithmetic"]), script
    subject = model.architecture + (" with this adapter" if model.own_adapter else "")
    finding = Finding.of(
        "load.wrong-result",
        (model.architecture, model.own_adapter.source) if model.own_adapter else model.architecture,
        "error",
        "client" if _is_the_exporters_doing(trial) else "vllm",
        message=f"vLLM's log-probabilities for {subject} differ from {source} "
        f"by up to {gap:.2g}, where {allowed:.2g} is allowed.",
        error=engine_scripts.MISMATCH,
    )
    outcome = Outcome("fail", finding.message, [finding], covered=["arithmetic"])
    script.attach(finding, outcome)
    return outcome, script


def _is_the_exporters_doing(trial: Trial) -> bool:
    """So it is, if vLLM agrees with transformers about the exported files themselves."""
    model = trial.subject.model
    if model.variant != "merged" or model.reference is None:
        return False
    subject = dataclasses.replace(trial.subject, model=dataclasses.replace(model, reference=None))
    return compare(dataclasses.replace(trial, subject=subject))[0].status == "pass"
