"""Fixes for the faults of a checkpoint's or an adapter's own files."""

from __future__ import annotations

import dataclasses
import tempfile
from pathlib import Path

from ..bench import Bench
from ..checkpoint.inspection import Inspection
from ..checks import load, pooling
from ..crash import Crash
from ..engine.trial import Trial, run_trial
from ..errors import HarnessError, NoVerdict
from ..repro import checkpoint_scripts
from ..repro.fix import Fix
from ..subjects.models import Model
from . import engine

# One fault often hides the next.
MAX_CHANGES = 4
COPY = "The script writes such a copy beside itself, or in a folder that you name."


def search(broken: Inspection, bench: Bench) -> Fix | None:
    """Make each error's change in turn, until the files have none and the results are right."""
    mended, steps = broken, list[str]()
    while mended.errors:
        cause = mended.errors[0].cause
        if cause.can_merge:
            return merge(broken.model, bench)
        if cause.change is None or len(steps) == MAX_CHANGES:
            return None
        steps.append(cause.change.summary)
        mended = bench.inspection(cause.change.applied_to(mended.model))
    if mended.crash or mended.doubt:
        return None
    model, script = mended.model, None
    try:
        trial = bench.trial(model)
        if fix := engine.as_it_is(trial, model):
            steps.append(fix.summary)
        elif fix := engine.search(trial, bench):
            steps.append(fix.summary)
            model, script = fix.model or model, fix.script
        else:
            _require_verdict(trial)
            return merge(broken.model, bench) if model.own_adapter else None
    except HarnessError:
        raise
    except NoVerdict as stop:
        steps.append(f"It then loads at full size; its results were not compared. {stop}")
    adapter = model.own_adapter
    if model.repair or (adapter and adapter.repair):
        steps.insert(-1, COPY)
        script = None
    script = script or checkpoint_scripts.for_fix(bench.environment, mended, broken.errors[0])
    python, serve = engine.usage(model)
    return Fix(" ".join(dict.fromkeys(steps)), python, serve, script, model=model)


def merge(model: Model, bench: Bench) -> Fix | None:
    """Tried on the miniatures of the base and the adapter. The script merges the real ones."""
    inspection = bench.inspection(model)
    if inspection.weights is None or model.overrides:
        return None
    options = {name: value for name, value in model.options.items() if "lora" not in name}
    with tempfile.TemporaryDirectory(dir=bench.worker.scratch) as folder:
        merged = Model(engine.MERGED, model.name, Path(folder), real_weights=True, options=options)
        try:
            trial = bench.trial(dataclasses.replace(model, real_weights=False), takes_text=True)
            subject = trial.subject
            with trial.reference_job() as job:
                arguments = {"model_class": subject.model_class, "trust": subject.trust}
                job.call("miniature.merge", folder=str(subject.folder), into=folder, **arguments)
            attempt = run_trial(bench.worker, merged, bench.gpu, bench.settings)
        except (Crash, NoVerdict):
            return None
        if not (fix := engine.as_it_is(attempt, merged)):
            return None
    overlay = subject.overlay
    model_class = str(subject.model_class)
    script = checkpoint_scripts.for_merge(bench.environment, inspection, model_class, overlay)
    summary = f"Merge the adapter into its base. {COPY} {fix.summary}"
    return Fix(summary, fix.python, fix.serve, script)


def _require_verdict(trial: Trial) -> None:
    """Raise `NoVerdict` if the trial neither passed nor failed."""
    if trial.crash:
        trial.rule_out_others(trial.crash)
    else:
        (load if trial.subject.model.kind == "generate" else pooling).compare(trial)
