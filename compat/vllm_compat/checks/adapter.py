"""A LoRA adapter that is given to vLLM as if it were a model, or that it applies wrongly."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import tempfile
from pathlib import Path

from ..bench import Bench
from ..crash import Crash
from ..engine import blame
from ..engine.trial import run_trial
from ..errors import NoVerdict, Untested
from ..repro.engine_scripts import MISMATCH
from ..repro.script import Script, ending_in
from ..results import Outcome
from ..subjects.adapters import design_of
from ..subjects.models import Model
from . import load, pooling

# Every adapter has these, or they only describe it.
USUAL_KEYS = ("r", "lora_alpha", "lora_dropout", "peft_type", "task_type", "peft_version", "bias")


def run(model: Model, bench: Bench) -> Outcome:
    with (
        tempfile.TemporaryDirectory(dir=bench.worker.scratch) as folder,
        bench.worker.job(bench.settings.timeout) as job,
    ):
        for name, path in model.small_files.items():
            if "/" not in name:
                Path(folder, name).symlink_to(path)
        try:
            job.call("adapters.read_config", folder=folder)
        except Crash as crash:
            blame.rule_out_machine(crash, bench.worker.device)
            return _failure(model, bench, crash, folder)
    raise Untested(
        "This release finds the adapter's base by itself; check the base with --export peft."
    )


def _failure(model: Model, bench: Bench, crash: Crash, folder: str) -> Outcome:
    # The script gives the folder the same name, so it ends in the same words.
    crash.message = crash.message.replace(folder, "model")
    message = "The folder holds a LoRA adapter that was never merged, and vLLM cannot serve that as a model."
    finding = crash.as_finding("load.crash", "error", "checkpoint", message)
    outcome = Outcome("fail", message, [finding])
    code = (
        'os.chdir(Path(__file__).parent)\nvllm.EngineArgs(model="model").create_engine_config()\n'
    )
    script = Script.in_environment(bench.environment, ending_in(crash, code))
    script.copies = {f"model/{name}": path for name, path in model.small_files.items()}
    script.attach(finding, outcome)
    return outcome


def name_ignored_setting(model: Model, bench: Bench, outcome: Outcome) -> None:
    """Find the setting without which vLLM and PEFT agree, and say so in the finding."""
    assert model.own_adapter is not None
    finding, settings = outcome.findings[0], design_of(model.own_adapter)["settings"]
    if finding.error != MISMATCH:
        return
    for key in [k for k, value in settings.items() if k not in USUAL_KEYS and value]:
        plainer = model.own_adapter.with_config({key: None})
        if _agrees(dataclasses.replace(model, own_adapter=plainer, real_weights=False), bench):
            finding.name = key
            finding.message += (
                f" They agree without the adapter's {key}, which vLLM does not honour."
            )
            outcome.reason = finding.message
            return


def _agrees(model: Model, bench: Bench) -> bool:
    with contextlib.suppress(NoVerdict):
        trial = run_trial(bench.worker, model, bench.gpu, bench.settings)
        try:
            compare = (load if model.kind == "generate" else pooling).compare
            return not trial.crash and compare(trial)[0].status == "pass"
        finally:
            shutil.rmtree(trial.subject.folder)
    return False
