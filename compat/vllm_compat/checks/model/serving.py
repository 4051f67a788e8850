"""Ask the release's request handlers about a model, and lay out the files that its author had."""

import functools
import shutil
from pathlib import Path
from typing import TypeVar

from vllm_compat.checks.script import Script, folder_code, literal
from vllm_compat.inputs.file_kinds import belongs_to_tokenizer
from vllm_compat.inputs.models import ADAPTER_CONFIG, Model
from vllm_compat.runtime.workers import Job
from vllm_compat_worker import protocol
from vllm_compat_worker.protocol import Call
from .checkpoint.full_size import FullSize, changed_files

T = TypeVar("T")
# These size an engine, and the handlers have none.
ENGINE_ONLY = ("dtype", "enforce_eager", "max_num_seqs", "num_gpu_blocks_override")


class Server:
    """One process with the model's handlers open, which stages share while nothing else runs."""

    def __init__(self, full: FullSize) -> None:
        self._full, self.model, self.workspace = full, full.model, full.workspace
        self._job: Job | None = None
        adapter = self.model.own_adapter
        # A trainer saves its tokenizer beside an adapter, and that is the one it trained with.
        self._adapter = adapter if adapter and adapter.has_tokenizer else None
        self.author: Model = (self._adapter or self.model).as_saved

    @property
    def trust(self) -> bool:
        return self._full.files.trust

    def call(self, call: Call[T]) -> T:
        """Call a probe in the process that has `HANDLER`. Raises `Crash`."""
        return self.open().call(call)

    def open(self) -> Job:
        """Return that process, after starting it if another job has taken its place. Raises `Crash`."""
        worker, seconds = self.workspace.worker.on_cpu(), self.workspace.settings.timeout
        with worker.shared_job(seconds, str(self._full.files.folder)) as job:
            if job is not self._job:
                job.call(self._opening)
                self._job = job
        return job

    @functools.cached_property
    def saved(self) -> Path:
        """A folder with the small files as they were saved, whatever a fix has changed since."""
        files = dict(self.model.as_saved.small_files)
        if self._adapter:
            files = {name: path for name, path in files.items() if not belongs_to_tokenizer(name)}
            files.update(self.author.small_files)
        folder = self._full.new_folder()
        for name, path in files.items():
            if name != ADAPTER_CONFIG and (self.trust or not name.endswith(".py")):
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, folder / name)
        return folder

    def script(self) -> Script:
        """Return a script that sets `saved`, and opens the `handler` on the files as they are served."""
        script, model = Script.in_environment(self.workspace.environment), self.model
        script.places.update({self.saved: "saved", self._full.files.folder: "folder"})
        source = folder_code(model, with_weights=False)
        script.add(f"saved = {folder_code(self.author, with_weights=False)}")
        if changed := changed_files(model):
            script.add(
                "folder = new_folder()", f"link_files({source}, folder, {script.edits(changed)})"
            )
        else:
            script.add(f"folder = {source if self._adapter else 'saved'}")
        options = literal(self._opening.arguments["options"])
        return script.add(script.call(self._opening, options=options))

    @functools.cached_property
    def _opening(self) -> Call[object]:
        ours = {*ENGINE_ONLY, "gpu_memory_utilization"}
        options = {name: value for name, value in self._full.options.items() if name not in ours}
        adapter = self.saved if self._adapter else None
        return protocol.open_chat_handler(self._full.files.folder, options, adapter)
