"""Rope scaling, sliding windows and chunked prefill agree with transformers, tried with short prompts."""

from collections.abc import Iterator
from dataclasses import replace

from vllm_compat.checks import blame
from vllm_compat.checks.fault import Fault
from vllm_compat.checks.script import Script, assertion, literal
from vllm_compat.core.errors import NoUsableGpu, Untested
from vllm_compat.inputs.models import Model
from vllm_compat_worker import protocol
from ..answers import Answer, Gap, Held, NotApplicable, Note
from ..blame.engine import cpu_only_refusal
from ..miniature import long_runs
from ..miniature.long_measures import Measure, measure
from ..miniature.scripts import MISMATCH, in_reference, starting, with_model
from ..miniature.trial import control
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


def run(subject: Subject) -> Iterator[Answer]:
    trial, length = subject.trial, subject.evidence("config")
    if trial.is_encoder_decoder:
        yield NotApplicable()
        return
    if length is None or not trial.long_runs:
        raise Untested("It was not run past short prompts, since an earlier step did not finish.")
    measures = measure(trial, length)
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
    if wrong := sorted(
        (m for m in measures if m.is_wrong), key=lambda m: m.run.kind != "positions"
    ):
        yield replace(_fault(wrong[0]), changes=guesses(subject))
    elif not gaps:
        yield Held(script=_script(held[-1])) if held else NotApplicable()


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
    failure = blame.Failure(crash, trial.device)
    stop = next(filter(None, (rule(failure) for rule in blame.RULES)), None)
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
            measures = measure(good, good.length) if isinstance(good.length, int) else []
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
        return Fault(
            "load.crash", crash.cause, message, name=name, crash=crash, script=script, advice=advice
        )
    error, message = (
        MISMATCH,
        (
            f"Short prompts are right, but {when}, vLLM's log-probabilities for "
            f"{model.architecture} differ from {trial.reference_name} by up to {found.gap:.2g}, "
            f"where {found.allowed:.2g} is allowed."
        ),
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
