"""Run a release's own model class and weight loader at full size, on the meta device."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import vllm

from ..releases.engine_api import as_objects
from .empty_reads import EmptyReads
from .tracking import Tracker

# A release has its default loader in some of these.
LOADER_MODULES = ("loader", "base_loader", "default_loader", "dummy_loader")
LOADERS = ("DefaultModelLoader", "DummyModelLoader")
PLAIN = (bool, int, float, str, type(None))


class Finished(BaseException):
    """Leaves the engine before it computes anything."""


class FullSizeLoad:
    """One attempt, in a process that starts no other engine. It can be asked even after a crash."""

    loader_modules: tuple[str, ...] = LOADER_MODULES
    loaders: tuple[str, ...] = LOADERS

    def __init__(self, folder: Any, **options: Any) -> None:
        self.folder, self.options = str(folder), as_objects(options)
        self.model: Any = None
        self.tracker = Tracker()
        self.reads = EmptyReads(self.tracker)
        # How far it came: "engine", "model", "weights", "adapter" or "done".
        self.stage = "engine"
        self._adapter: str | None = None
        self._stops_when_built = False
        self._patches = contextlib.ExitStack()
        self._tracking = contextlib.ExitStack()
        self._parameters: dict[str, Any] = {}
        self._buffers: list[Any] = []

    def run(self, adapter: Any = None) -> FullSizeLoad:
        """Load the weights, and then any LoRA `adapter`. Raises what the release raises."""
        self._adapter = str(adapter) if adapter else None
        with self._patches, contextlib.suppress(Finished):
            self._watch()
            self._started(vllm.LLM(self.folder, **self.options))
        self.stage = "done"
        return self

    def build(self) -> FullSizeLoad:
        """Only make the model, which needs no weight files."""
        self._stops_when_built = True
        return self.run()

    def unfilled(self) -> list[str]:
        """The parameters that the checkpoint did not fill, or filled only in part."""
        parameters = self._parameters.items()
        return [name for name, parameter in parameters if not self.tracker.is_filled(parameter)]

    def unused(self) -> list[tuple[str, str]]:
        """The file and name of each tensor that the loader read and dropped."""
        held = [*self._parameters.values(), *self._buffers]
        used = self.tracker.placed.union(*map(self.tracker.sources_of, held))
        return [source for source in self.tracker.shapes if source not in used]

    def used_in_part(self) -> list[tuple[str, str]]:
        return list(filter(self.tracker.is_read_in_part, self.tracker.shapes))

    def report(self) -> dict[str, Any]:
        """How far it came, and what became of the tensors."""
        if self.stage in ("engine", "model"):
            return {"stage": self.stage}
        return {
            "stage": self.stage,
            "opened": self.reads.opened,
            "current": self.reads.current,
            "read": list(self.tracker.shapes),
            "unfilled": [] if self._adapter else self.unfilled(),
            "unused": self.unused(),
            "used_in_part": self.used_in_part(),
            "overwritten": self.tracker.overwritten,
        }

    def settings(self) -> dict[str, Any]:
        """The class and the plain attributes of every layer: what vLLM made of the config."""
        found = {}
        for path, module in self.model.named_modules():
            # An attention layer keeps some of its settings in its backend.
            for holder in (vars(module), getattr(vars(module).get("impl"), "__dict__", {})):
                for name, value in holder.items():
                    parts = value if isinstance(value, (list, tuple)) else [value]
                    if not name.startswith("_") and all(isinstance(p, PLAIN) for p in parts):
                        found[f"{path}.{name}"] = value
            found[path] = type(module).__name__
        return found

    def note_parameters(self) -> None:
        """Keep the model's tensors as the loader left them. Arranging replaces some."""
        if self.model is not None and not self._parameters:
            named = self.model.named_parameters()
            self._parameters = {name: parameter.detach() for name, parameter in named}
            self._buffers = list(self.model.buffers())

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Until the run ends, replace the owner's function by one that gets the real one first."""
        real = getattr(owner, name)
        wrapped = lambda *arguments, **named: wrapper(real, *arguments, **named)  # noqa: E731
        self._patches.enter_context(mock.patch.object(owner, name, wrapped))

    def _watch(self) -> None:
        replacements = {
            "initialize_model": self._initialize_model,
            "process_weights_after_loading": self._arrange,
            "initialize_dummy_weights": lambda *arguments, **named: None,
        }
        paths = (f"model_executor.model_loader.{name}" for name in self.loader_modules)
        for module in release_modules(*paths):
            for name, value in vars(module).copy().items():
                if name.lstrip("_") in replacements:
                    self._wrap(module, name, replacements[name.lstrip("_")])
                if name in self.loaders and value.__module__ == module.__name__:
                    self._wrap(value, "load_model", self._load_model)
        if self._adapter:
            from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

            self._wrap(LRUCacheWorkerLoRAManager, "create_lora_manager", self._add_adapter)

    def _arrange(self, arrange: Callable[..., Any], *given: Any, **named: Any) -> None:
        """The step that arranges the values for the kernels is left out."""

    def _load_model(self, load_model: Callable[..., Any], loader: Any, **named: Any) -> Any:
        self.stage = "model"
        devices = named.get("device_config") or named["vllm_config"].device_config
        devices.device = torch.device("meta")
        with self._tracking:
            try:
                model = load_model(loader, **named)
            finally:
                self.note_parameters()
        self._loaded()
        return model

    def _started(self, llm: Any) -> None:
        raise NotImplementedError("the engine started without the loader that was watched")

    def _loaded(self) -> None:
        if not self._adapter:
            raise Finished
        self.stage = "engine"

    def _initialize_model(self, initialize: Callable[..., Any], *given: Any, **named: Any) -> Any:
        self.model = initialize(*given, **named)
        if self._stops_when_built:
            raise Finished
        self.stage = "weights"
        self._tracking.enter_context(self.reads.installed())
        self._tracking.enter_context(self.tracker)
        return self.model

    def _add_adapter(
        self, create: Callable[..., Any], manager: Any, *given: Any, **named: Any
    ) -> None:
        from vllm.lora.request import LoRARequest

        create(manager, *given, **named)
        self.stage = "adapter"
        self.tracker = Tracker()
        self.reads = EmptyReads(self.tracker)
        with self.reads.installed(), self.tracker:
            manager.add_adapter(LoRARequest("adapter", 1, self._adapter))
        raise Finished


def release_modules(*names: str) -> Iterator[Any]:
    """Import those of these modules of vLLM that the release has."""
    for name in names:
        with contextlib.suppress(ModuleNotFoundError):
            yield importlib.import_module(f"vllm.{name}")
