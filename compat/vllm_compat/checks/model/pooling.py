"""Embeddings, class probabilities and reward scores agree with transformers."""

import math
from typing import Any

from vllm_compat.checks import blame
from vllm_compat.checks.script import Script
from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Unsupported, Untested
from vllm_compat.core.results import Finding, Outcome
from vllm_compat.matrix.cells import Cell
from vllm_compat_worker import protocol
from vllm_compat_worker.comparing import flatten, pooled_gap, right_forms, shape, values_of
from . import load, pooling_requests
from .engine.crash_rules import rule_out_others
from .engine.pooling_modes import pooling_modes
from .engine.tolerances import tolerance
from .engine.trial import MissingTensor, Trial, trial_of
from .scripts import engine_scripts


def run(cell: Cell, workspace: Workspace) -> Outcome:
    assert cell.model is not None
    trial = trial_of(workspace, cell.model)
    if trial.start_crash:
        return load.run(cell, workspace)
    if crash := trial.request_crash:
        rule_out_others(trial, crash)
        if crash.is_refusal and crash.frames[-1].module.startswith("vllm.entrypoints"):
            raise Unsupported(crash.summary)
        return load.crashed(
            "pooling.crash", "A pooling request crashes the engine", crash, trial, workspace
        )
    try:
        outcome, _ = compare(trial)
    except MissingTensor as lack:
        return load.runs_without_a_tensor("pooling.wrong-result", lack, trial)
    pooling_requests.send_the_users(trial, outcome)
    pooling_requests.explore(trial, outcome)
    _send_generation_request(trial, outcome)
    return outcome


def compare(trial: Trial) -> tuple[Outcome, Script]:
    """Hold the pooled values against transformers. Return the verdict and its script."""
    outcome, modes, allowed = compare_inputs(trial, trial.answers + trial.scores)
    script = engine_scripts.for_pooled_values(trial, modes, allowed)
    for finding in outcome.findings:
        script.attach(finding, outcome)
    return outcome, script


def compare_inputs(trial: Trial, answers: list[dict[str, Any]]) -> tuple[Outcome, list[str], float]:
    """Each answer has its "values", and a "prompt", "text" or "pair".

    Return the verdict, the pooling modes that count as right, and the tolerance.
    """
    modes, raw = pooling_modes(trial.subject.model), values_of(answers)
    outputs = trial.reference_outputs(answers)
    if not modes:
        _require_same_parts(trial, raw, outputs)
    forms, (gap, form) = right_forms(outputs, modes), pooled_gap(answers, outputs, modes)

    def compute(dtype: str) -> Any:
        return right_forms(trial.reference_outputs(answers, dtype), modes)[form]

    allowed = tolerance(trial.options["dtype"], forms[form], compute)
    if gap <= allowed:
        reason = f"The results are within {gap:.0e} of {trial.reference_name} ({form})."
        return Outcome("pass", reason, covered=["arithmetic"]), modes, allowed
    cause, message = _describe_mismatch(trial, raw, next(iter(forms.values())), gap)
    finding = Finding.of(
        "pooling.wrong-result",
        cause,
        "error",
        "vllm",
        message=message,
        error=engine_scripts.MISMATCH,
    )
    return Outcome("fail", message, [finding], covered=["arithmetic"]), modes, allowed


def _require_same_parts(trial: Trial, answers: list[Any], logits: list[Any]) -> None:
    """Reward models with code of their own score whole texts, tokens or steps, as they please."""
    got, wanted = shape(answers[0]), shape(logits[0])
    architecture = trial.subject.model.architecture
    if architecture.endswith("RewardModel") and math.prod(got) != math.prod(wanted):
        raise Untested(
            f"vLLM and the code of {architecture} score different parts of a text; compare its scores yourself."
        )


def _describe_mismatch(
    trial: Trial, answers: list[Any], expected: list[Any], gap: float
) -> tuple[str, str]:
    """The cause, and a sentence about it."""
    got, wanted = (flatten(values[0]) for values in (answers, expected))
    if len(got) != len(wanted):
        shapes = [list(shape(values[0])) for values in (answers, expected)]
        return (
            "shape",
            f"vLLM returns a result of shape {shapes[0]} where transformers' has {shapes[1]}.",
        )
    if len(set(flatten(answers))) == 1:
        logits = ", ".join(f"{flatten(values)[0]:.2f}" for values in expected)
        why = ", as a softmax over one label does" if got == [1] else ""
        return (
            "constant",
            f"vLLM returns {got[0]} for every input{why}; transformers gives {logits}.",
        )
    architecture = trial.subject.model.architecture
    return (
        architecture,
        f"vLLM's results for {architecture} differ from transformers' by up to {gap:.2g}.",
    )


def _send_generation_request(trial: Trial, outcome: Outcome) -> None:
    """Clients that hold an engine do this by mistake, and should get a clear refusal."""
    submit = protocol.submit_generation(protocol.LLM, trial.prompts[0])
    with trial.engine() as job:
        accepted = False
        try:
            job.call(submit)
            accepted = True
            job.call(protocol.finish_requests(protocol.LLM))
        except Crash as crash:
            blame.rule_out_own_trouble(crash)
            if crash.is_refusal and not accepted:
                return
            if trial.worker.device == "cpu" and blame.is_cpu_limit(crash):
                return
            message = (
                "A generation request to this pooling model crashes inside the engine instead of "
                "being refused, so a client that sends one gets no clear error."
            )
            finding = crash.as_finding("pooling.crash", "warning", "vllm", message)
            outcome.add(finding)
            engine_scripts.for_generation_request(trial, submit, crash).attach(finding, outcome)
