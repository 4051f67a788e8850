"""Send a trial's long runs, and measure how far each is from transformers."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from vllm_compat.runtime.workers import Job
from vllm_compat_worker import protocol
from vllm_compat_worker.comparing import generation_gap
from ..attempt import Attempt
from . import long_runs
from .long_runs import LongRun, Rope
from .options import engine_options
from .reference import rounding_at, tolerance
from .trial import Trial

# The control asks only whether both sides spread alike. A real fault has begun to show in it.
CONTROL_SLACK = 10
# As long as an engine is started for, since its cache must hold that many tokens.
LONGER_ENGINE = 8192


@dataclass
class Measure:
    """How one long run fared."""

    trial: Trial  # With the config and the options under which it ran.
    run: LongRun
    gap: float = 0
    allowed: float = 0
    # Why it shows nothing.
    obstacle: str | None = None
    # By how many tokens vLLM's window is the longer, if that is the whole difference.
    offset: int = 0

    @property
    def has_short_table(self) -> bool:
        rows, length = self.run.report.get("rows"), self.trial.length
        return bool(rows) and isinstance(length, int) and rows < length  # type: ignore[operator]

    @property
    def is_wrong(self) -> bool:
        is_off = bool(self.run.crash) or self.has_short_table or self.gap > self.allowed
        return is_off and not (self.obstacle or self.offset)


def measure(trial: Trial, length: int) -> list[Measure]:
    found = _compared(trial, trial.long_runs)
    if rope := long_runs.rope_of(trial.files):
        found = _with_longer_engine(trial, rope, length, found)
    if windows := long_runs.windows_of(trial.files, length):
        found.append(_past_windows(trial, windows))
    return found


def _with_longer_engine(
    trial: Trial, rope: Rope, length: int, found: list[Measure]
) -> list[Measure]:
    """Add runs in a second engine, where the rotations depend on an engine's `max_model_len`."""
    files = trial.files
    if rope.needs_own_engine(length):
        longer = _started_for(trial, (rope.original_length or length) + 1)
        return found + _in_new_engine(longer, long_runs.far_runs(files, rope, length))
    if short := next((m for m in found if m.has_short_table), None):
        length = min(length, LONGER_ENGINE)
        longer = replace(_started_for(trial, length), length=length)
        again = _in_new_engine(longer, long_runs.far_runs(files, rope, length))
        if again[0].run.report.get("rows") != short.run.report["rows"]:
            return [m for m in found if m.run.kind == "chunks"] + again
    return found


def _started_for(trial: Trial, length: int) -> Trial:
    files = trial.files
    model = replace(files.model, options={"max_model_len": length, **files.model.options})
    options = engine_options(
        replace(files, model=model), trial.workspace.gpu, trial.release["options"]
    )
    return replace(trial, options=options)


def _past_windows(trial: Trial, windows: dict[str, Any]) -> Measure:
    files = trial.files
    run = long_runs.window_run(files, decodes_exactly=trial.choices.get("engine") != "V0")
    with _with_config(trial, long_runs.with_short_windows(files, windows)) as narrowed:
        (found,) = _in_new_engine(narrowed, [replace(run)])
        if found.run.crash and "attention_chunk_size" in windows:
            options = {"block_size": long_runs.BLOCK, **trial.options}
            (found,) = _in_new_engine(replace(narrowed, options=options), [run])
    for offset in (1, -1) if found.is_wrong and not found.run.crash else ():
        with _with_config(trial, long_runs.with_short_windows(files, windows, offset)) as other:
            (again,) = _compared(other, [found.run])
        if not (again.is_wrong or again.obstacle):
            return replace(found, offset=offset)
    return found


@contextlib.contextmanager
def _with_config(trial: Trial, config: dict[str, Any]) -> Iterator[Trial]:
    path = trial.files.folder / "config.json"
    saved = path.read_bytes()
    path.write_text(json.dumps(config))
    try:
        yield replace(trial, files=replace(trial.files, config=config))
    finally:
        path.write_bytes(saved)


def _in_new_engine(trial: Trial, runs: list[LongRun]) -> list[Measure]:
    """Send the runs to an engine with the trial's new settings. The first answers for its start."""
    with Attempt(is_under_test=True) as attempt, trial.engine() as job:
        long_runs.send(job, runs)
    if attempt.crash:
        return [Measure(trial, replace(runs[0], crash=attempt.crash))]
    return _compared(trial, runs)


def _compared(trial: Trial, runs: list[LongRun]) -> list[Measure]:
    # Without chunks, that run only repeats the short prompts.
    runs = [run for run in runs if run.kind != "chunks" or run.report.get("is_chunked", True)]
    if not runs:
        return []
    with trial.text_reference_job() as job:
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

    with Attempt() as attempt:
        expected = compute("float32")
        allowed = tolerance(trial.options["dtype"], expected, compute) + rounding_at(run.reach)
    if attempt.crash:
        return replace(found, obstacle=f"transformers gives no answer ({attempt.crash})")
    allowed *= CONTROL_SLACK if run.kind == "control" else 1
    return replace(found, gap=generation_gap(answers, expected), allowed=round(allowed, 3))
