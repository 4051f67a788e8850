"""Reproductions of what goes wrong only in long contexts."""

from vllm_compat.checks.script import Script, assertion, literal
from vllm_compat.core.crash import Crash
from vllm_compat_worker import protocol
from ..engine.long_runs import LongRun
from ..engine.trial import Trial
from .engine_scripts import MISMATCH, in_reference, starting, with_model

SHORT_TABLE = "AssertionError: vLLM accepts positions that it has no rotations for"


def for_configuration(trial: Trial, crash: Crash) -> Script:
    script = with_model(trial)
    return script.add(script.call(trial.configuring_call(), show=True), ending_in=crash)


def for_run(trial: Trial, run: LongRun, allowed: float) -> Script:
    script = with_model(trial)
    script.add(
        *starting(script, trial),
        f"prompts = {literal(run.prompts)}",
        f"report = {script.call(run.call(), prompts='prompts')}",
        ending_in=run.crash,
    )
    if run.crash:
        return script
    if run.report["rows"]:
        script.add(assertion(f'report["rows"] >= {trial.length}', SHORT_TABLE))
    call = protocol.long_log_probabilities(trial.reference_terms(), [], [], run.stride)
    return script.add(
        'answers = report["answers"]',
        f"expected = {in_reference(script, trial, call, prompts='prompts', answers='answers')}",
        'print("largest difference:", gap := generation_gap(answers, expected))',
        assertion(f"gap <= {allowed}", MISMATCH),
    )
