"""Merge an adapter into its base: on miniatures for the check, and for real in the fix's script."""

import dataclasses

from vllm_compat.checks.downloads import folder_code
from vllm_compat.checks.flags import as_arguments
from vllm_compat.checks.script import Script
from vllm_compat.inputs.models import Model
from vllm_compat_worker import protocol
from .attempt import Attempt
from .checkpoint.scripts import DESTINATION
from .miniature.scripts import overlay_line
from .miniature.trial import trial_of
from .stage import Subject

# What a fix calls the folder that its script writes.
MERGED = "merged"


def merge_miniatures(subject: Subject, base: Model) -> tuple[Model, Script] | None:
    """Return the merged miniature and the script that merges the real ones, if they can be merged.

    `base` is the subject's model without the adapter and its options.
    """
    model, adapter = subject.model, subject.model.own_adapter
    assert adapter is not None
    # The script merges the files as they are saved.
    if (
        not subject.weights
        or model.is_quantized
        or model.overrides
        or model.repair
        or adapter.repair
    ):
        return None
    trial = trial_of(subject.workspace, dataclasses.replace(model, real_weights=False), True)
    files, folder = trial.files, subject.scratch / MERGED
    folder.mkdir()
    with Attempt() as attempt, trial.reference_job() as job:
        job.call(protocol.try_merge(files.folder, folder, str(files.model_class), files.trust))
    if attempt.crash:
        return None
    merging = (
        f"{overlay_line(files.overlay)}\nnewer(merge_adapter, "
        if files.overlay
        else "merge_adapter("
    )
    trust = ", trust_remote_code=True" if files.trust else ""
    options = {name: value for name, value in subject.layout.options.items() if "lora" not in name}
    script = Script.in_environment(subject.workspace.environment).add(
        f"base = {folder_code(model, with_weights=True)}",
        f"adapter = {folder_code(adapter, with_weights=True)}",
        DESTINATION.format("folder", MERGED).rstrip(),
        f"{merging}base, adapter, folder, {files.model_class!r}, torch_dtype='auto'{trust})",
        f"FullSizeLoad(folder, {as_arguments(options)}).run()",
        'print("Now: vllm serve", folder)',
    )
    kept = {name: value for name, value in base.options.items() if name in model.options}
    return Model(MERGED, model.name, folder, real_weights=True, options=kept), script
