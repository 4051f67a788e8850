"""Embeddings, class probabilities and reward scores agree with transformers."""

from __future__ import annotations

import math
from typing import Any

from ..bench import Bench
from ..crash import Crash
from ..engine import blame, numbers, pooled
from ..engine.trial import MissingTensor, Trial
from ..errors import Unsupported, Untested
from ..matrix.cells import Cell
from ..repro import engine_scripts
from ..repro.script import Script
from ..results import Finding, Outcome
from . import load, requests


def run(cell: Cell, bench: Bench) -> Outcome:
    assert cell.model is not None
    trial = bench.trial(cell.model)
    if trial.start_crash:
        return load.run(cell, bench)
    if crash := trial.request_crash:
        trial.rule_out_others(crash)
        if crash.is_refusal and crash.frames[-1].module.startswith("vllm.entrypoints"):
            raise Unsupported(crash.summary)
        return load.crashed(
            "pooling.crash", "A pooling request crashes the engine", crash, trial, bench
        )
    try:
        outcome, _ = compare(trial)
    except MissingTensor as lack:
        return load.runs_without_a_tensor("pooling.wrong-result", lack, trial)
    requests.send_the_users(trial, outcome)
    requests.explore(trial, outcome)
    _send_generation_request(trial, outcome)
    return outcome


def compare(trial: Trial) -> tuple[Outcome, Script]:
    """The verdict, and a script that repeats the comparison."""
    answers = [
        {"prompt": p, "values": v} for p, v in zip(trial.prompts, trial.answers, strict=True)
    ]
    outcome, modes, allowed = compare_inputs(trial, answers + trial.scores)
    pairs = [answer["pair"] for answer in trial.scores]
    script = engine_scripts.for_pooled_values(trial, modes, allowed, pairs)
    for finding in outcome.findings:
        script.attach(finding, outcome)
    return outcome, script


def compare_inputs(trial: Trial, answers: list[dict[str, Any]]) -> tuple[Outcome, list[str], float]:
    """Each answer has its "values", and a "prompt", "text" or "pair".

    Return the verdict, the pooling modes that count as right, and the tolerance.
    """
    model = trial.subject.model
    modes = pooled.pooling_modes(model) if model.kind == "embed" else []

    def compute(dtype: str) -> dict[str, Any]:
        values = trial.reference_outputs(answers, dtype)
        return pooled.embedding_forms(values, modes) if modes else pooled.score_forms(values)

    forms = compute("float32")
    raw = [a["values"] if isinstance(a["values"], list) else [a["values"]] for a in answers]
    got = pooled.direction(raw) if modes else _scores(trial, raw, forms["logits"])
    # A release may activate the scores of pairs in another way than those of single texts.
    singles = sum("pair" not in answer for answer in answers)
    gap, form = max(
        min((numbers.largest_gap(got[part], values[part]), name) for name, values in forms.items())
        for part in (slice(singles), slice(singles, None))
        if got[part]
    )
    allowed = numbers.tolerance(trial, forms[form], lambda dtype: compute(dtype)[form])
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


def _scores(trial: Trial, answers: list[Any], logits: list[Any]) -> list[Any]:
    """Reward models with code of their own score whole texts, tokens or steps, as they please."""
    got, wanted = numbers.shape(answers[0]), numbers.shape(logits[0])
    architecture = trial.subject.model.architecture
    if architecture.endswith("RewardModel") and math.prod(got) != math.prod(wanted):
        raise Untested(f"vLLM and the code of {architecture} score different parts of a text.")
    return answers


def _describe_mismatch(
    trial: Trial, answers: list[Any], expected: list[Any], gap: float
) -> tuple[str, str]:
    """The cause, and a sentence about it."""
    got, wanted = (numbers.flatten(values[0]) for values in (answers, expected))
    if len(got) != len(wanted):
        shapes = [list(numbers.shape(values[0])) for values in (answers, expected)]
        return (
            "shape",
            f"vLLM returns a result of shape {shapes[0]} where transformers' has {shapes[1]}.",
        )
    if len(set(numbers.flatten(answers))) == 1:
        logits = ", ".join(f"{numbers.flatten(values)[0]:.2f}" for values in expected)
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
    with trial.engine() as job:
        accepted = False
        try:
            job.call("engine.submit_generation", prompt=trial.prompts[0])
            accepted = True
            job.call("engine.finish_requests")
        except Crash as crash:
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
            engine_scripts.for_generation_request(trial, crash).attach(finding, outcome)
