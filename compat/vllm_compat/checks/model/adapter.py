"""A LoRA adapter that is given to vLLM as if it were a model, or that it applies wrongly."""

import contextlib
import dataclasses
import shutil
import tempfile
from pathlib import Path

from vllm_compat.checks import blame
from vllm_compat.checks.script import Script
from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import NoVerdict, Untested
from vllm_compat.core.results import Outcome
from vllm_compat.inputs.adapters import design_of
from vllm_compat.inputs.models import Model
from vllm_compat_worker import protocol
from . import load, pooling
from .engine.trial import run_trial

# Every adapter has these, or they only describe it.
USUAL_KEYS = ("r", "lora_alpha", "lora_dropout", "peft_type", "task_type", "peft_version", "bias")


def run(model: Model, workspace: Workspace) -> Outcome:
    with (
        tempfile.TemporaryDirectory(dir=workspace.worker.scratch) as folder,
        workspace.job() as job,
    ):
        for name, path in model.small_files.items():
            if "/" not in name:
                Path(folder, name).symlink_to(path)
        try:
            job.call(protocol.read_engine_config(Path(folder)))
        except Crash as crash:
            blame.rule_out_machine(crash, workspace.worker.device)
            return _failure(model, workspace, crash, folder)
    raise Untested(
        "This release finds the adapter's base by itself; check the base with --export peft."
    )


def _failure(model: Model, workspace: Workspace, crash: Crash, folder: str) -> Outcome:
    # The script gives the folder the same name, so it ends in the same words.
    crash.message = crash.message.replace(folder, "model")
    message = "The folder holds a LoRA adapter that was never merged, and vLLM cannot serve that as a model."
    finding = crash.as_finding("load.crash", "error", "checkpoint", message)
    outcome = Outcome("fail", message, [finding], details={"blame": "checkpoint-files"})
    script = Script.in_environment(workspace.environment)
    script.places[Path(folder)] = 'Path("model")'
    reading = script.call(protocol.read_engine_config(Path(folder)), show=True)
    script.add("os.chdir(BESIDE)", reading, ending_in=crash)
    script.copies = {f"model/{name}": path for name, path in model.small_files.items()}
    script.attach(finding, outcome)
    return outcome


def name_ignored_setting(model: Model, workspace: Workspace, outcome: Outcome) -> None:
    """Find the setting without which vLLM and PEFT agree, and say so in the finding."""
    assert model.own_adapter is not None
    finding, settings = outcome.findings[0], design_of(model.own_adapter)["settings"]
    if "arithmetic" not in outcome.covered or finding.name:
        return
    for key in [k for k, value in settings.items() if k not in USUAL_KEYS and value]:
        plainer = model.own_adapter.with_config({key: None})
        if _agrees(dataclasses.replace(model, own_adapter=plainer, real_weights=False), workspace):
            finding.name = key
            finding.message += (
                f" They agree without the adapter's {key}, which vLLM does not honour."
            )
            outcome.reason = finding.message
            return


def _agrees(model: Model, workspace: Workspace) -> bool:
    with contextlib.suppress(NoVerdict):
        trial = run_trial(workspace.worker, model, workspace.gpu, workspace.settings)
        try:
            compare = (load if model.kind == "generate" else pooling).compare
            return not trial.crash and compare(trial)[0].status == "pass"
        finally:
            shutil.rmtree(trial.subject.folder)
    return False
