"""Put a checkpoint to the release's own loader at its real size, without its values."""

import contextlib
import functools
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vllm_compat.checks import blame
from vllm_compat.checks.attempt import ask, reported
from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.crash import Crash
from vllm_compat.inputs.models import Model, merged
from vllm_compat.inputs.weights import Shapes, Weights
from vllm_compat.runtime.gpus import Gpu
from vllm_compat.runtime.workers import Job, Worker
from vllm_compat_worker import protocol
from vllm_compat_worker.protocol import Call, Json
from vllm_compat_worker.weights.hollow import link_files, write_fetched_ranges, write_safetensors
from ..blame.card import lacks_values
from ..miniature import reference
from ..miniature.assembly import lay_out
from ..miniature.options import engine_options

Source = tuple[str, str]  # A file's name and a tensor's.


@dataclass
class Load:
    """What the loader did. `vllm_compat_worker.weights.loading` explains each part."""

    stage: str
    crash: Crash | None = None
    opened: list[str] = field(default_factory=list)
    current: Source | None = None
    read: list[Source] = field(default_factory=list)
    unfilled: list[str] = field(default_factory=list)
    unused: list[Source] = field(default_factory=list)
    used_in_part: list[Source] = field(default_factory=list)
    overwritten: list[tuple[Source, Source]] = field(default_factory=list)

    @property
    def used(self) -> list[Source]:
        unused = set(map(tuple, self.unused))
        return [source for source in self.read if tuple(source) not in unused]


@dataclass(frozen=True)
class Expected:
    """What transformers saves for a config. `tied` maps each name left out to the one kept."""

    shapes: Shapes
    tied: dict[str, str]

    def misfits(self, real: Shapes) -> set[str]:
        """Return the names of tensors that are missing, unexpected or of another shape."""
        wanted = {**{name: self.shapes[kept] for name, kept in self.tied.items()}, **self.shapes}
        return {n for n in real if real[n] != wanted.get(n)} | (self.shapes.keys() - real.keys())


class FullSize:
    """One model on one release. Raises `Crash` where vLLM does not even import."""

    def __init__(
        self, workspace: Workspace, model: Model, scratch: Path, gpu: Gpu | None = None
    ) -> None:
        self.workspace, self.model, self.gpu, self._scratch = workspace, model, gpu, scratch
        with workspace.job() as job:
            self.known_options = job.call(protocol.describe_release())["options"]
            trust = workspace.settings.trust_remote_code
            self.files = lay_out(job, model, self.new_folder(), trust, "full")

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        options = engine_options(self.files, self.gpu, self.known_options)
        options.pop("load_format", None)
        return options

    def load(self, folder: Path, adapter: Path | None = None, **options: Any) -> Load:
        call = protocol.load_at_full_size(folder, {**self.options, **options}, adapter)
        return Load(**self.report(self.workspace.worker, call))

    def report(self, worker: Worker, call: Call[Json]) -> Json:
        """Call a probe that reports how far a load came, with its "crash" made a `Crash`."""
        report = self.workspace.ask(call, worker, is_under_test=True)
        if isinstance(report, Crash):
            return {"stage": "engine", "crash": report}
        if crash := reported(report["crash"]):
            # What follows differs from run to run: a folder of ours, or a set in any order.
            unstable = rf"{re.escape(str(self._scratch))}|\{{['\"]"
            crash.message = re.split(unstable, crash.message)[0].rstrip()
        return {**report, "crash": crash}

    def is_our_limit(self, crash: Crash) -> bool:
        """Return whether the crash comes from having no values, or no GPU."""
        device = self.workspace.worker.device
        if lacks_values(crash) or blame.worker_limit(blame.Failure(crash, device)):
            return True
        return device == "cpu" and blame.is_cpu_limit(crash)

    def stage(self, weights: Weights) -> Path:
        """Return a folder of these weights for vLLM to load: the user's own, where that serves."""
        model = weights.model
        if not (model.repair or weights.remote or changed_files(model)):
            return weights.folder
        folder = self.new_folder()
        if model.is_adapter:
            (folder / model.config_name).write_text(json.dumps(model.config))
        else:
            link_files(self.files.folder, folder, {})
        if model.repair:
            tensors = {n: (s.tensor.dtype, s.tensor.shape) for n, s in weights.tensors.items()}
            name = "adapter_model.safetensors" if model.is_adapter else "model.safetensors"
            write_safetensors(folder / name, tensors)
            return folder
        if weights.remote:
            write_fetched_ranges(weights.remote.record, folder)
        link_files(weights.folder, folder, {})
        return folder

    @functools.cached_property
    def expected(self) -> Expected | None:
        with self.expecting() as expect:
            return expect({})

    @contextlib.contextmanager
    def expecting(self) -> Iterator[Callable[[dict[str, Any]], Expected | None]]:
        """Yield a function from changes of the config to the tensors that transformers then saves."""
        for worker in reference.candidates(self.workspace.worker, self.model):
            with self.workspace.job(worker) as job:
                if self._expect(job, {}):
                    yield functools.partial(self._expect, job)
                    return
        yield lambda changes: None

    def _expect(self, job: Job, changes: dict[str, Any]) -> Expected | None:
        config = merged(self.files.config, changes)
        found = ask(job, protocol.expected_tensors(self.files.folder, config, self.files.trust))
        return Expected(**found) if isinstance(found, dict) else None

    @functools.cached_property
    def ideal_folder(self) -> Path | None:
        """A folder with the same config, and just the tensors that it calls for."""
        if self.expected is None:
            return None
        folder = self.new_folder()
        link_files(self.files.folder, folder, {})
        tensors = {name: ("F32", shape) for name, shape in self.expected.shapes.items()}
        write_safetensors(folder / "model.safetensors", tensors)
        return folder

    @functools.cached_property
    def control(self) -> Load | None:
        """The load of `ideal_folder`. What goes wrong there too is not the fault of the checkpoint's files."""
        return self.load(self.ideal_folder) if self.ideal_folder else None

    def layer_settings(self, files: dict[str, Any], saved: Path | None = None) -> Json | Crash:
        """Return what vLLM builds with these JSON `files`, or with one file just as it was `saved`."""
        folder = self.new_folder()
        if saved:
            (folder / saved.name).write_bytes(saved.read_bytes())
        link_files(self.files.folder, folder, files)
        if isinstance(
            built := self.workspace.ask(protocol.layer_settings(folder, self.options)), Crash
        ):
            built.message = built.message.replace(str(folder), str(self.model.folder))
        return built

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))


def changed_files(model: Model) -> dict[str, Any]:
    """Return the small files that a load gets in another form than the user saved, by name."""
    is_as_saved = model.is_adapter and not model.is_resaved
    names = [] if is_as_saved else model.rewritten
    files: dict[str, Any] = {name: model.small_files[name].read_text("utf-8") for name in names}
    return {**files, model.config_name: model.config} if model.overrides else files


def has_quantized_files(model: Model) -> bool:
    """Return whether it was saved quantized, rather than being quantized as it loads."""
    return replace(model, options={}).is_quantized
