"""Rope scaling, sliding windows and chunked prefill agree with transformers, tried with short prompts."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from vllm_compat.checks import blame
from vllm_compat.checks.attempt import Attempt
from vllm_compat.checks.fault import Fault
from vllm_compat.checks.script import Script, assertion, literal
from vllm_compat.core.errors import NoUsableGpu, Untested
from vllm_compat.inputs.models import Model
from vllm_compat.runtime.workers import Job
from vllm_compat_worker import protocol
from vllm_compat_worker.comparing import generation_gap, largest_gap
from ..answers import Answer, Gap, Held, NotApplicable, Note
from ..blame.engine import cpu_only_refusal
from ..miniature import long_runs
from ..miniature.long_runs import LongRun, Rope
from ..miniature.options import engine_options
from ..miniature.running import control
from ..miniature.scripts import MISMATCH, in_reference, starting, with_model
from ..miniature.tolerance import rounding_at, tolerance
from ..miniature.trial import Trial
from ..stage import Stage, Subject
from .engine import guesses

TOPICS = {
    "chunks": "Chunked prefill",
    "control": "Rope at long positions",
    "positions": "Rope at long positions",
    "window": "A prompt longer than the window",
}
# One has a window in every layer, and the other in every second.
KNOWN_GOOD = [Model(f"arch:{name}ForCausalLM", name, None) for name in ("Mistral", "Gemma2")]
SHORT_TABLE = "AssertionError: vLLM accepts positions that it has no rotations for"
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


def run(subject: Subject) -> Iterator[Answer]:
    trial, length = subject.trial, subject.evidence("config")
    if trial.is_encoder_decoder:
        yield NotApplicable()
        return
    if trial.files.no_reference:
        raise Untested("Without a right answer, long contexts were not compared.")
    if length is None or not trial.long_runs:
        raise Untested("It was not run past short prompts, since an earlier step did not finish.")
    measures = _measure(trial, length)
    _rule_out_our_limits(measures)
    gaps = {TOPICS[m.run.kind]: m.obstacle for m in reversed(measures) if m.obstacle}
    rope = long_runs.rope_of(trial.files)
    if rope and "dynamic" in rope.types:
        gaps[TOPICS["positions"]] = "vLLM and transformers scale it by different lengths"
    yield from (Gap(f"{topic} was not compared, since {why}.") for topic, why in gaps.items())
    held = [m for m in measures if not (m.obstacle or m.is_wrong or m.run.kind == "control")]
    reached = {
        "max_model_len": length,
        "last_position": max((m.run.reach for m in held), default=None),
        "window": any(m.run.kind == "window" for m in held),
        "chunked_prefill": any(m.run.report["is_chunked"] for m in held),
    }
    yield Note(details={"long_context": reached})
    yield from (_offset_fault(found) for found in measures if found.offset)
    # A wrong rotation shows a little in every prompt, so it explains the other runs too.
    if wrong := [m for m in measures if m.is_wrong]:
        first = min(wrong, key=lambda m: m.run.kind != "positions")
        yield replace(_fault(first), changes=guesses(subject))
    elif not gaps:
        yield Held(script=_script(held[-1])) if held else NotApplicable()


def _measure(trial: Trial, length: int) -> list[Measure]:
    found = _compared(trial, list(filter(trial.can_send, trial.long_runs)))
    if spread := [replace(run) for run in trial.long_runs if not trial.can_send(run)]:
        found += _in_new_engine(_uncompiled(trial), spread)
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
    return _uncompiled(replace(trial, options=options))


def _uncompiled(trial: Trial) -> Trial:
    return replace(trial, options={**trial.options, "enforce_eager": True})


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
        obstacle = None if run.crash else "an earlier request ended the engine"
        return replace(found, obstacle=obstacle)
    answers = run.report["answers"]

    def compute(dtype: str) -> list[Any]:
        terms = trial.reference_terms(dtype)
        return job.call(protocol.long_log_probabilities(terms, run.prompts, answers, run.stride))

    slack = CONTROL_SLACK if run.kind == "control" else 1
    with Attempt() as attempt:
        expected = compute("float32")
        gap, rounding = generation_gap(answers, expected), rounding_at(run.reach)
        if run.kind == "control" and trial.files.has_experts:
            # A slight fault may turn one close choice of experts. Unequal spreading moves every step.
            steps = zip(answers[0]["values"], expected[0], strict=True)
            gap = sorted(largest_gap(*step) for step in steps)[-2]
        allowed = tolerance(trial, gap - rounding, expected, compute) + rounding
    if attempt.crash:
        return replace(found, obstacle=f"transformers gives no answer ({attempt.crash})")
    return replace(found, gap=gap, allowed=round(allowed * slack, 3))


def _rule_out_our_limits(measures: list[Measure]) -> None:
    """Give an obstacle to each wrong run whose fault may lie in the way that we ran it."""
    spread = next((m for m in measures if m.run.kind == "control"), None)
    if spread and spread.is_wrong and not spread.has_short_table:
        spread.obstacle = "its positions could not be spread here"
    for found in measures:
        if found.run.kind == "positions" and spread and spread.obstacle:
            found.obstacle = spread.obstacle
        if found.is_wrong and found.run.crash:
            found.obstacle = _why_our_crash(found)
        is_in_attention = found.run.kind in ("chunks", "window")
        if found.is_wrong and is_in_attention and _fails_for_known_good(found):
            found.obstacle = "a known-good model does not get that right here either"


def _why_our_crash(found: Measure) -> str | None:
    trial, crash = found.trial, found.run.crash
    assert crash is not None
    trial.hide_folder(crash)
    stop = blame.first_match(blame.RULES, blame.Failure(crash, trial.device))
    if isinstance(stop, NoUsableGpu):
        raise stop
    if stop or cpu_only_refusal(trial, crash):
        return f"it stops here for a reason of ours ({crash})"
    if found.run.kind == "window":
        return f"the engine stops with a window as short as ours ({crash})"
    return None


def _fails_for_known_good(found: Measure) -> bool:
    for model in KNOWN_GOOD:
        with control(found.trial.workspace, model) as good:
            measures = _measure(good, good.length) if isinstance(good.length, int) else []
        if any(m.is_wrong and m.run.kind == found.run.kind for m in measures):
            return True
    return False


def _fault(found: Measure) -> Fault[None]:
    trial, run = found.trial, found.run
    model, rope = trial.model, long_runs.rope_of(trial.files)
    name, advice = None, "Switch chunked prefill off, or use another release."
    when = f"with a prompt that comes in chunks of {run.chunk} tokens"
    if run.kind == "window":
        name = next(iter(long_runs.windows_of(trial.files, long_runs.WINDOW + 1)), None)
        when = "with a prompt longer than its window, which was cut short"
        advice = "Keep max_model_len within the window, or use another release."
    elif rope and run.kind != "chunks":
        name, when = rope.key, f"at positions up to {run.reach:,}"
        advice = f"Use a release that reads {name} as transformers does, or only short prompts."
    script = _script(found)
    if crash := run.crash:
        message = f"Short prompts are right, and the engine fails {when}."
        return Fault.of_crash("load.crash", crash, message, name=name, script=script, advice=advice)
    error = MISMATCH
    message = (
        f"Short prompts are right, but {when}, vLLM's log-probabilities for "
        f"{model.architecture} differ from {trial.reference_name} by up to {found.gap:.2g}, "
        f"where {found.allowed:.2g} is allowed."
    )
    if found.has_short_table:
        rows, error = run.report["rows"], SHORT_TABLE
        message = f"vLLM accepts {trial.length:,} tokens, and has rotations for only {rows:,}."
        advice = f"Set max_model_len to at most {rows}."
    cause = model.source, run.kind, found.has_short_table
    return Fault(
        "load.wrong-result", cause, message, name=name, error=error, script=script, advice=advice
    )


def _offset_fault(found: Measure) -> Fault[None]:
    """Return a warning: a short window magnifies this, and we cannot tell how the model was trained."""
    architecture, how = found.trial.model.architecture, "longer" if found.offset > 0 else "shorter"
    return Fault(
        "load.wrong-result",
        ("window", architecture, found.offset),
        f"For {architecture}, vLLM's window is one token {how} than transformers'.",
        "warning",
        name="sliding_window",
        error=MISMATCH,
        script=_script(found),
        advice="Expect small differences between the two, once a prompt is longer than the window.",
    )


def _script(found: Measure) -> Script:
    trial, run = found.trial, found.run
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
        assertion(f"gap <= {found.allowed}", MISMATCH),
    )


def _applies(subject: Subject) -> bool:
    # An export's answers come from files of its own, whose config is not ours to change.
    model = subject.model
    return subject.is_direct("load") and model.kind == "generate" and model.reference is None


STAGE = Stage("long-context", run, _applies, needs=("arithmetic", "config"), is_required=False)
