"""Put a checkpoint to the release's own loader at its real size, without its values."""

import contextlib
import functools
import json
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_compat.checks import blame
from vllm_compat.core.crash import Crash
from vllm_compat.core.settings import Settings
from vllm_compat.inputs.models import Model, merged
from vllm_compat.inputs.weights import Shapes, Weights
from vllm_compat.runtime.gpus import Gpu
from vllm_compat.runtime.workers import Job, Worker
from vllm_compat_worker import protocol
from vllm_compat_worker.weights.hollow import link_files, write_fetched_ranges, write_safetensors
from ..engine import reference_workers
from ..engine.model_folder import lay_out
from ..engine.options import engine_options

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


class FullSize:
    """One model on one release. Raises `Crash` where vLLM does not even import."""

    def __init__(
        self, worker: Worker, model: Model, gpu: Gpu | None, settings: Settings, scratch: Path
    ) -> None:
        self.worker, self.model, self.settings, self._scratch = worker, model, settings, scratch
        with worker.job(settings.timeout) as job:
            self.known_options = job.call(protocol.describe_release())["options"]
            trust = settings.trust_remote_code
            self.subject = lay_out(job, model, self._new_folder(), trust, "full")
        self.gpu = gpu

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        options = engine_options(self.subject, self.gpu, self.known_options)
        options.pop("load_format", None)
        return options

    def load(self, folder: Path, adapter: Path | None = None, **options: Any) -> Load:
        call = protocol.load_at_full_size(folder, {**self.options, **options}, adapter)
        with self.worker.job(self.settings.timeout) as job:
            try:
                report = job.call(call)
            except Crash as crash:
                return Load("engine", crash)
        load = Load(**{**report, "crash": report["crash"] and Crash.from_json(report["crash"])})
        if load.crash:
            blame.rule_out_own_trouble(load.crash)
            # What follows differs from run to run: a folder of ours, or a set in any order.
            unstable = rf"{re.escape(str(self._scratch))}|\{{['\"]"
            load.crash.message = re.split(unstable, load.crash.message)[0].rstrip()
        return load

    def is_our_limit(self, crash: Crash) -> bool:
        """Whether the crash comes from having no values, or no GPU."""
        lacks_values = crash.type.endswith("NeedsValues") or "meta" in crash.message.lower().split()
        if lacks_values or crash.ending:
            return True
        return self.worker.device == "cpu" and blame.is_cpu_limit(crash)

    def stage(self, weights: Weights) -> Path:
        """Return a folder of these weights for vLLM to load: the user's own, where that serves."""
        model = weights.model
        if not (model.repair or weights.remote or model.overrides or model.oddly_saved):
            return weights.folder
        folder = self._new_folder()
        if model.is_adapter:
            (folder / model.config_name).write_text(json.dumps(model.config))
        else:
            link_files(self.subject.folder, folder, {})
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
            return expect({})  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def expecting(self) -> Iterator[Any]:
        """A function from changes of the config to the `Expected` tensors, or None."""
        for worker in reference_workers.candidates(self.worker, self.model):
            with worker.job(self.settings.timeout) as job:
                if self._expect(job, {}):
                    yield functools.partial(self._expect, job)
                    return
        yield lambda changes: None

    def _expect(self, job: Job, changes: dict[str, Any]) -> Expected | None:
        call = protocol.expected_tensors(
            self.subject.folder, merged(self.subject.config, changes), self.subject.trust
        )
        with contextlib.suppress(Crash):
            found = job.is_alive and job.call(call)
            return Expected(**found) if found else None
        return None

    @functools.cached_property
    def ideal_folder(self) -> Path | None:
        """The same config with just the tensors that it calls for."""
        if self.expected is None:
            return None
        folder = self._new_folder()
        link_files(self.subject.folder, folder, {})
        tensors = {name: ("F32", shape) for name, shape in self.expected.shapes.items()}
        write_safetensors(folder / "model.safetensors", tensors)
        return folder

    @functools.cached_property
    def control(self) -> Load | None:
        """Load `ideal_folder`. What goes wrong there too is not the fault of the checkpoint's files."""
        return self.load(self.ideal_folder) if self.ideal_folder else None

    def layer_settings(self, config: dict[str, Any]) -> dict[str, Any] | Crash:
        """What vLLM builds from another config."""
        folder = self._new_folder()
        link_files(self.subject.folder, folder, {"config.json": config})
        with self.worker.job(self.settings.timeout) as job:
            try:
                return job.call(protocol.layer_settings(folder, self.options))
            except Crash as crash:
                return crash

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))
