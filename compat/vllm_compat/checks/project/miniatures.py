"""Answer a test's fixtures: a miniature of a model, and engine options that suit the machine."""

import tempfile
from pathlib import Path
from typing import Any

from vllm_compat.checks import blame
from vllm_compat.checks.model.miniature.assembly import build, lay_out
from vllm_compat.checks.model.miniature.client_run import CONTEXT, options_for_clients
from vllm_compat.checks.model.miniature.options import engine_options
from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Unsupported, Untested, UsageError
from vllm_compat.core.files import digest
from vllm_compat.inputs.model_lookup import find_model
from vllm_compat_worker import protocol


class Miniatures:
    def __init__(self, workspace: Workspace, cwd: Path) -> None:
        self.workspace, self.cwd = workspace, cwd
        self._folders: dict[str, str] = {}
        self._options: dict[str, dict[str, Any]] = {}

    def answer(self, question: dict[str, Any]) -> dict[str, Any]:
        """Return what was asked for, or the reason to `skip` or to `fail`. Raises `HarnessError`."""
        if "options_for" in question:
            return {"options": self._options.get(question["options_for"]) or self._plain_options()}
        source, config = question["model"], question["config"]
        try:
            if (key := digest(source, config)) not in self._folders:
                self._folders[key] = self._make(source, config)
        except UsageError as stop:
            return {"fail": str(stop)}
        except (Unsupported, Untested, Crash) as stop:
            if isinstance(stop, Crash):
                blame.apply((blame.stand_in_bug, blame.worker_bug), blame.Failure(stop, ""))
            return {"skip": f"No miniature of {source} could be made: {stop}"}
        return {"folder": self._folders[key]}

    def _make(self, source: str, config: dict[str, Any]) -> str:
        workspace, settings = self.workspace, self.workspace.settings
        model = find_model(source, self.cwd, overrides=config).unquantized
        folder = Path(tempfile.mkdtemp(dir=workspace.worker.scratch, prefix="miniature-"))
        with workspace.job() as job:
            known = job.call(protocol.describe_release())["options"]
            subject = lay_out(job, model, folder, settings.trust_remote_code, "small")
            subject = build(subject, workspace.worker, "small", settings.timeout)
        options = engine_options(subject, workspace.gpu, known)
        self._options[str(folder)] = options_for_clients(subject, options, workspace.gpu)
        return str(folder)

    def _plain_options(self) -> dict[str, Any]:
        gpu = self.workspace.gpu
        dtype = "float32" if gpu is None else "bfloat16" if gpu.capability >= (8, 0) else "float16"
        return {"dtype": dtype, "enforce_eager": gpu is None, "max_model_len": CONTEXT}
