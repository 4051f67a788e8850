"""Run a release's own model class and weight loader at full size, on the meta device."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import vllm

from .empty_reads import EmptyReads
from .tracking import Tracker

# A release has its default loader in some of these.
LOADER_MODULES = ("loader", "base_loader", "default_loader")
PLAIN = (bool, int, float, str, type(None))


class _Finished(BaseException):
    """Leaves the engine before it computes anything."""


class FullSizeLoad:
    """One attempt, in a process that starts no other engine. It can be asked even after a crash."""

    def __init__(self, folder: Any, **options: Any) -> None:
        self.folder, self.options = str(folder), options
        self.model: Any = None
        self.tracker = Tracker()
        self.reads = EmptyReads(self.tracker)
        # How far it came: "engine", "model", "weights", "adapter" or "done".
        self.stage = "engine"
        self._adapter: str | None = None
        self._stops_when_built = False
        self._tracking = contextlib.ExitStack()

    def run(self, adapter: Any = None) -> FullSizeLoad:
        """Load the weights, and then any LoRA `adapter`. Raises what the release raises."""
        self._adapter = str(adapter) if adapter else None
        with self._patched(), contextlib.suppress(_Finished):
            vllm.LLM(self.folder, **self.options)
            raise NotImplementedError("the engine started without the loader that was watched")
        self.stage = "done"
        return self

    def build(self) -> FullSizeLoad:
        """Only make the model, which needs no weight files."""
        self._stops_when_built = True
        return self.run()

    def unfilled(self) -> list[str]:
        """The parameters that the checkpoint did not fill, or filled only in part."""
        parameters = self.model.named_parameters()
        return [name for name, parameter in parameters if not self.tracker.is_filled(parameter)]

    def unused(self) -> list[tuple[str, str]]:
        """The file and name of each tensor that the loader read and dropped."""
        held = [*self.model.parameters(), *self.model.buffers()]
        used = self.tracker.placed.union(*map(self.tracker.sources_of, held))
        return [source for source in self.tracker.shapes if source not in used]

    def used_in_part(self) -> list[tuple[str, str]]:
        return list(filter(self.tracker.is_read_in_part, self.tracker.shapes))

    def settings(self) -> dict[str, Any]:
        """The class and the plain attributes of every layer: what vLLM made of the config."""
        found = {}
        for path, module in self.model.named_modules():
            # An attention layer keeps some of its settings in its backend.
            for holder in filter(
                None, [vars(module), getattr(vars(module).get("impl"), "__dict__", {})]
            ):
                for name, value in holder.items():
                    parts = value if isinstance(value, (list, tuple)) else [value]
                    if not name.startswith("_") and all(isinstance(p, PLAIN) for p in parts):
                        found[f"{path}.{name}"] = value
            found[path] = type(module).__name__
        return found

    @contextlib.contextmanager
    def _patched(self) -> Iterator[None]:
        replacements = {
            "initialize_model": self._initialize_model,
            # This arranges the values for the kernels.
            "process_weights_after_loading": lambda *arguments, **named: None,
        }
        with contextlib.ExitStack() as patches:

            def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
                real = getattr(owner, name)
                wrapped = lambda *arguments, **named: wrapper(real, *arguments, **named)  # noqa: E731
                patches.enter_context(mock.patch.object(owner, name, wrapped))

            for module in _loader_modules():
                for name in vars(module).copy():
                    if name.lstrip("_") in replacements:
                        wrap(module, name, replacements[name.lstrip("_")])
                if hasattr(module, "DefaultModelLoader"):
                    wrap(module.DefaultModelLoader, "load_model", self._load_model)
            if self._adapter:
                from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

                wrap(LRUCacheWorkerLoRAManager, "create_lora_manager", self._add_adapter)
            yield

    def _load_model(self, load_model: Callable[..., Any], loader: Any, **named: Any) -> Any:
        self.stage = "model"
        devices = named.get("device_config") or named["vllm_config"].device_config
        devices.device = torch.device("meta")
        with self._tracking:
            model = load_model(loader, **named)
        if not self._adapter:
            raise _Finished
        self.stage = "engine"
        return model

    def _initialize_model(self, initialize: Callable[..., Any], *given: Any, **named: Any) -> Any:
        self.model = initialize(*given, **named)
        if self._stops_when_built:
            raise _Finished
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
        raise _Finished


def _loader_modules() -> Iterator[Any]:
    for name in LOADER_MODULES:
        with contextlib.suppress(ModuleNotFoundError):
            yield importlib.import_module(f"vllm.model_executor.model_loader.{name}")
