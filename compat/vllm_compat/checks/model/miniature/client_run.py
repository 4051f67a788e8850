"""Put a trial's model to a client, record what came of it, and write the script that does so again."""

import importlib.util
import itertools
import json
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vllm_compat.checks.flags import flag_words
from vllm_compat.checks.script import Name, Script, indent, literal, pins_of
from vllm_compat.core.crash import Crash
from vllm_compat.inputs.runnable_clients import MODEL_VARIABLE, RunnableClient, copy_package
from vllm_compat.inputs.templates import templates_in
from vllm_compat.runtime.environments.environment import Environment
from vllm_compat.runtime.gpus import Gpu
from vllm_compat_worker import protocol
from .folder import POSITION_KEYS, ModelFolder
from .options import portable, with_memory_share
from .scripts import with_model
from .trial import POOLING_TASKS, Trial

TEXTS = ["Hello.", "A longer text, about owls."]
# Clients wrap a text in their own template, which a byte tokenizer spells out.
CONTEXT = 512
# Sized for our own short prompts.
NOT_PASSED_ON = ("max_num_seqs", "num_gpu_blocks_override")
OPTIONS_VARIABLE = "VLLM_COMPAT_OPTIONS"
NO_REPORTING = {
    "GRADIO_ANALYTICS_ENABLED": "False",
    "SWANLAB_MODE": "disabled",
    "WANDB_MODE": "disabled",
}
# A driver has the whole model on disk.
NO_DOWNLOADS = {"HF_HUB_OFFLINE": "1"}


@dataclass
class ClientRun:
    runnable: RunnableClient
    trial: Trial
    environment: Environment
    model: dict[str, Any]
    options: dict[str, Any]
    crash: Crash | None = None
    answers: list[dict[str, Any]] = field(default_factory=list)

    @property
    def variables(self) -> dict[str, str]:
        if self.runnable.driver:
            return {**NO_REPORTING, **NO_DOWNLOADS}
        return {**NO_REPORTING, OPTIONS_VARIABLE: json.dumps(self.options)}

    def script(self, *further: str) -> Script:
        """Return a script that runs the client, and then the `further` lines on its `answers`."""
        script = with_model(self.trial, with_tokenizer=True)
        setup, script.body = script.body, ""
        script.pins, script.starts_vllm = pins_of(self.environment), True
        options = portable(self.options, self.trial.model, self.trial.workspace.gpu)
        variables, model = dict(self.variables), dict(self.model)
        if changed := {name: value for name, value in options.items() if isinstance(value, Name)}:
            flags = {f"--{name.replace('_', '-')}": value for name, value in changed.items()}
            before = ["", *model["flags"]]
            model["flags"] = [
                Name(f"str({flags[flag]})") if flag in flags else word
                for flag, word in itertools.pairwise(before)
            ]
            if OPTIONS_VARIABLE in variables:
                variables[OPTIONS_VARIABLE] = Name(f"json.dumps({literal(options)})")
        script.add(f"os.environ.update({literal(variables)})", "end_when_the_engine_dies()")
        driver, path = self.runnable.driver, self.runnable.path
        if driver:
            script.texts["client_driver.py"] = importlib.util.decode_source(
                driver.file.read_bytes()
            )
            if path:
                script.add(
                    "sys.dont_write_bytecode = True", f"sys.path.insert(0, {str(path.parent)!r})"
                )
            lines = [
                "from client_driver import drive",
                f"answers = drive(str(folder), {literal(model)},\n    {literal(options)})",
            ]
        else:
            lines = [
                f"os.environ[{MODEL_VARIABLE!r}] = str(folder)",
                f"runpy.run_path({str(path)!r}, run_name='__main__')",
            ]
        main = setup + "with ending_every_process():\n" + indent("\n".join([*lines, *further]))
        # The engine's other processes import this file too.
        return script.add('if __name__ == "__main__":', indent(main))


def drive(runnable: RunnableClient, trial: Trial, environment: Environment) -> ClientRun:
    files = trial.files
    options = options_for_clients(files, trial.options, trial.workspace.gpu)
    client_run = ClientRun(runnable, trial, environment, _describe(trial, options), options)
    worker, driver = trial.workspace.worker, runnable.driver
    with (
        tempfile.TemporaryDirectory(dir=worker.scratch) as folder,
        worker.job(trial.workspace.settings.timeout, uses_vllm=False) as job,
    ):
        copy_package(runnable, Path(folder))
        arguments = [str(files.folder), client_run.model, options] if driver else None
        variables = {**client_run.variables, MODEL_VARIABLE: str(files.folder)}
        program, cwd = (driver.file, Path(folder)) if driver else (runnable.path, Path.cwd())
        assert program is not None
        call = protocol.run_client(
            environment.python, worker.device, Path(folder), program, arguments, variables, cwd
        )
        ended = job.call(call)
    if "answers" in ended or not (driver or ended["status"]):
        client_run.answers = ended.get("answers", [])
    elif "crash" in ended:
        client_run.crash = crash = Crash.from_json(ended["crash"])
        # The client's folder is temporary, and would make each run's traceback differ.
        crash.frames = [replace(f, file=f.file.removeprefix(f"{folder}/")) for f in crash.frames]
    else:
        client_run.crash = Crash.from_exit(ended["status"])
    return client_run


def options_for_clients(
    files: ModelFolder, options: dict[str, Any], gpu: Gpu | None
) -> dict[str, Any]:
    """Return our engine options, with room for somebody else's requests."""
    sentences = files.model.optional_json("sentence_bert_config.json").get("max_seq_length")
    # Some encoders keep two positions for padding.
    limits = [CONTEXT, *(n - 2 for n in files.setting(*POSITION_KEYS)), sentences or CONTEXT]
    ours = {name: value for name, value in options.items() if name not in NOT_PASSED_ON}
    options = {**ours, "max_model_len": min(n for n in limits if n > 0), **files.model.options}
    # The client's batches are larger than ours.
    return with_memory_share(files, options, gpu) if gpu else options


def _describe(trial: Trial, options: dict[str, Any]) -> dict[str, Any]:
    """Return what a driver is told about the model."""
    files, kind = trial.files, trial.files.model.kind
    return {
        "kind": kind,
        "architecture": files.model.architecture,
        "type": files.config.get("model_type"),
        "labels": len(files.settings.get("id2label") or ()),
        "has_template": bool(templates_in(files.folder)),
        "tasks": POOLING_TASKS.get(kind, []),
        "texts": TEXTS,
        "pairs": [answer["pair"] for answer in trial.scores],
        # Only later releases have a flag that switches this off, which is the default.
        "flags": flag_words(
            {k: v for k, v in options.items() if (k, v) != ("enforce_eager", False)}
        ),
    }
