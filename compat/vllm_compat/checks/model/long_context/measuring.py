"""Send a trial's long runs, and measure how far each is from transformers."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from vllm_compat.core.crash import Crash
from vllm_compat.runtime.workers import Job
from vllm_compat_worker import protocol
from vllm_compat_worker.comparing import generation_gap
from ..engine import long_runs
from ..engine.long_runs import LongRun
from ..engine.options import engine_options
from ..engine.tolerances import rounding_at, tolerance
from ..engine.trial import Trial

# The control asks only whether both sides spread alike. A real fault has begun to show in it.
CONTROL_SLACK = 10


@dataclass
class Measure:
    trial: Trial  # With the config and the options under which it ran.
    run: LongRun
    gap: float = 0
    allowed: float = 0
    # Why it shows nothing.
    obstacle: str | None = None

    @property
    def has_short_table(self) -> bool:
        rows, length = self.run.report.get("rows"), self.trial.length
        return bool(rows) and isinstance(length, int) and rows < length  # type: ignore[operator]

    @property
    def is_wrong(self) -> bool:
        is_off = bool(self.run.crash) or self.has_short_table or self.gap > self.allowed
        return is_off and not self.obstacle


def measure(trial: Trial, length: int) -> list[Measure]:
    subject = trial.subject
    found = _compared(trial, trial.long_runs)
    rope = long_runs.rope_of(subject)
    if rope and rope.needs_own_engine(length):
        original = rope.original_length or length
        runs = long_runs.far_runs(subject, rope, length)
        model = replace(
            subject.model, options={"max_model_len": original + 1, **subject.model.options}
        )
        options = engine_options(replace(subject, model=model), trial.gpu, trial.release["options"])
        found += _in_new_engine(replace(trial, options=options), runs)
    if windows := long_runs.windows_of(subject, length):
        run = long_runs.window_run(subject, decodes_exactly=trial.choices.get("engine") != "V0")
        with _with_config(trial, long_runs.with_short_windows(subject, windows)) as narrowed:
            measures = _in_new_engine(narrowed, [replace(run)])
            if measures[0].run.crash and "attention_chunk_size" in windows:
                options = {"block_size": long_runs.BLOCK, **trial.options}
                measures = _in_new_engine(replace(narrowed, options=options), [run])
        found += measures
    return found


@contextlib.contextmanager
def _with_config(trial: Trial, config: dict[str, Any]) -> Iterator[Trial]:
    path = trial.subject.folder / "config.json"
    own = path.read_bytes()
    path.write_text(json.dumps(config))
    try:
        yield replace(trial, subject=replace(trial.subject, config=config))
    finally:
        path.write_bytes(own)


def _in_new_engine(trial: Trial, runs: list[LongRun]) -> list[Measure]:
    try:
        with trial.engine() as job:
            long_runs.send(job, runs)
    except Crash as crash:  # It started before we changed it.
        trial.hide_folder(crash)
        return [Measure(trial, runs[0], obstacle=f"no engine starts for that ({crash})")]
    return _compared(trial, runs)


def _compared(trial: Trial, runs: list[LongRun]) -> list[Measure]:
    # Without chunks, that run only repeats the short prompts.
    runs = [run for run in runs if run.kind != "chunks" or run.report.get("is_chunked", True)]
    if not runs:
        return []
    with trial.reference_job() as job:
        return [_compare(job, Measure(trial, run)) for run in runs]


def _compare(job: Job, found: Measure) -> Measure:
    trial, run = found.trial, found.run
    if not run.report:
        return (
            found if run.crash else replace(found, obstacle="an earlier request ended the engine")
        )
    answers = run.report["answers"]

    def compute(dtype: str) -> list[Any]:
        terms = trial.reference_terms(dtype)
        return job.call(protocol.long_log_probabilities(terms, run.prompts, answers, run.stride))

    try:
        expected = compute("float32")
        allowed = tolerance(trial.options["dtype"], expected, compute) + rounding_at(run.reach)
    except Crash as crash:
        return replace(found, obstacle=f"transformers gives no answer ({crash})")
    allowed *= CONTROL_SLACK if run.kind == "control" else 1
    return replace(found, gap=generation_gap(answers, expected), allowed=round(allowed, 3))
