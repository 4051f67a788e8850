"""Merge an adapter into its base: on miniatures for the check, and for real in the fix's script."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from vllm_compat.checks.attempt import Attempt
from vllm_compat.checks.flags import as_arguments
from vllm_compat.checks.script import Script, folder_code
from vllm_compat.inputs.models import Model
from vllm_compat.matrix.cells import Cell
from vllm_compat_worker import protocol
from .answers import Answers, Held
from .checkpoint.scripts import DESTINATION
from .miniature.folder import ModelFolder
from .miniature.running import trial_of
from .miniature.scripts import overlay_line
from .search import Run, Step
from .stage import Subject
from .verdict import verdict

# What a fix calls the folder that its script writes.
MERGED = "merged"


def try_merge(subject: Subject, step: Step, answers_for: Callable[[Cell], Answers]) -> Run | None:
    """Return the run of the merged miniature, if that passes and so does the real base by itself."""
    cell, model = subject.cell, subject.cell.model
    assert model is not None
    assert model.own_adapter is not None
    # The script merges the files as they are saved.
    is_changed = any(m.overrides or m.repair or m.rewritten for m in (model, model.own_adapter))
    if is_changed or model.is_quantized or not subject.weights:
        return None
    base = replace(model, own_adapter=None, options=_without_lora(model.options))
    if verdict(answers_for(replace(cell, model=base))).status != "pass":
        return None
    trial = trial_of(subject.workspace, replace(subject.model, real_weights=False), takes_text=True)
    files, folder = trial.files, subject.scratch / MERGED
    folder.mkdir()
    with Attempt() as attempt, trial.reference_job() as job:
        job.call(protocol.try_merge(files.folder, folder, str(files.model_class), files.trust))
    if attempt.crash:
        return None
    options = _without_lora(subject.model.options)
    merged = Model(MERGED, model.name, folder, real_weights=True, options=options)
    answers = answers_for(replace(cell, model=merged, for_gpu=None))
    if verdict(answers).status != "pass":
        return None
    script = _script(subject, model.own_adapter, files)
    answers[step.stage] = [Held(script=script), *answers[step.stage]]
    served = replace(merged, folder=Path(MERGED), options=base.options)
    return Run(replace(cell, model=served), answers, (step,))


def _without_lora(options: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in options.items() if "lora" not in name}


def _script(subject: Subject, adapter: Model, files: ModelFolder) -> Script:
    merging = "newer(merge_adapter, " if files.overlay else "merge_adapter("
    trust = ", trust_remote_code=True" if files.trust else ""
    return Script.in_environment(subject.workspace.environment).add(
        f"base = {folder_code(subject.model, with_weights=True)}",
        f"adapter = {folder_code(adapter, with_weights=True)}",
        DESTINATION.format("folder", MERGED).rstrip(),
        overlay_line(files.overlay) if files.overlay else "",
        f"{merging}base, adapter, folder, {files.model_class!r}, torch_dtype='auto'{trust})",
        f"FullSizeLoad(folder, {as_arguments(_without_lora(subject.layout.options))}).run()",
        'print("Now: vllm serve", folder)',
    )
