"""Fixes for the faults of a checkpoint's or an adapter's own files."""

import dataclasses
import tempfile
from pathlib import Path

from vllm_compat.checks.fix import Fix
from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import HarnessError, NoVerdict
from vllm_compat.inputs.models import Model
from vllm_compat_worker import protocol
from .. import load, pooling
from ..checkpoint.inspection import Inspection
from ..engine.crash_rules import rule_out_others
from ..engine.trial import Trial, run_trial, trial_of
from ..quantization.inspection import whole_inspection
from ..scripts import checkpoint_scripts
from ..usage import usage
from . import engine

# One fault often hides the next.
MAX_CHANGES = 4
COPY = "The script writes such a copy beside itself, or in a folder that you name."


def search(broken: Inspection, workspace: Workspace) -> Fix | None:
    """Make each error's change in turn, until the files have none and the results are right."""
    mended, steps = broken, list[str]()
    while mended.errors:
        cause = mended.errors[0].cause
        if cause.can_merge:
            return merge(broken.model, workspace)
        if cause.change is None or len(steps) == MAX_CHANGES:
            return None
        steps.append(cause.change.summary)
        mended = whole_inspection(workspace, cause.change.applied_to(mended.model))
    if mended.crash or mended.doubt or mended.refusal:
        return None
    model, script = mended.model, None
    try:
        trial = trial_of(workspace, model)
        if fix := engine.as_it_is(trial, model):
            steps.append(fix.summary)
        elif fix := engine.search(trial, workspace, model):
            steps.append(fix.summary)
            model, script = fix.model or model, fix.script
        else:
            _require_verdict(trial)
            return merge(broken.model, workspace) if model.own_adapter else None
    except HarnessError:
        raise
    except NoVerdict as stop:
        steps.append(f"It then loads at full size; its results were not compared. {stop}")
        steps[-1] = steps[-1].removesuffix(".") + "."
    if mended.on_card:
        steps.append(f"It loads for the {mended.on_card.card.name}; no quantized kernel ran.")
    adapter = model.own_adapter
    if model.repair or (adapter and adapter.repair):
        steps.insert(-2 if mended.on_card else -1, COPY)
        script = None
    script = script or checkpoint_scripts.for_fix(workspace.environment, mended, broken.errors[0])
    python, serve = usage(model)
    return Fix(" ".join(dict.fromkeys(steps)), python, serve, script, model=model)


def merge(model: Model, workspace: Workspace) -> Fix | None:
    """Try merging the adapter, on miniatures. The fix's script merges the real ones."""
    inspection = whole_inspection(workspace, model)
    if inspection.weights is None or model.overrides or model.is_quantized:
        return None
    options = {name: value for name, value in model.options.items() if "lora" not in name}
    with tempfile.TemporaryDirectory(dir=workspace.worker.scratch) as folder:
        merged = Model(engine.MERGED, model.name, Path(folder), real_weights=True, options=options)
        try:
            trial = trial_of(
                workspace, dataclasses.replace(model, real_weights=False), takes_text=True
            )
            subject = trial.subject
            with trial.reference_job() as job:
                job.call(
                    protocol.try_merge(
                        subject.folder, Path(folder), str(subject.model_class), subject.trust
                    )
                )
            attempt = run_trial(workspace.worker, merged, workspace.gpu, workspace.settings)
        except (Crash, NoVerdict):
            return None
        if not (fix := engine.as_it_is(attempt, merged)):
            return None
    overlay = subject.overlay
    model_class = str(subject.model_class)
    script = checkpoint_scripts.for_merge(workspace.environment, inspection, model_class, overlay)
    summary = f"Merge the adapter into its base. {COPY} {fix.summary}"
    return Fix(summary, fix.python, fix.serve, script)


def _require_verdict(trial: Trial) -> None:
    """Raise `NoVerdict` if the trial neither passed nor failed."""
    if trial.crash:
        rule_out_others(trial, trial.crash)
    else:
        (load if trial.subject.model.kind == "generate" else pooling).compare(trial)
