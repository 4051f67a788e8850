"""A folder that holds only a LoRA adapter is given to vLLM as if it were a model."""

from __future__ import annotations

import tempfile
from pathlib import Path

from ..bench import Bench
from ..crash import Crash
from ..engine import blame
from ..errors import Untested
from ..repro.script import Script, ending_in
from ..results import Outcome
from ..subjects.models import Model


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
