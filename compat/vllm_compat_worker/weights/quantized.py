"""Load a quantized checkpoint at full size, and see what its quantized layers get."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
import vllm
import vllm.config

from .empty_reads import EmptyReads
from .loading import LOADER_MODULES, LOADERS, FullSizeLoad
from .names import pattern
from .tracking import Guesser, KernelSkipper

# The parameters of a quantized layer without which no scheme can work, and those that some can spare.
VITAL = re.compile(r"(w\d+_)?(q?weight(_packed)?|scales|weight_(global_)?scale(_inv|_2)?)")
SPARABLE = re.compile(r".*(scale|zero|bias|g_idx$).*")
CACHE_SCALE = re.compile(r"\._?(q|k|v|kv|prob)_(scale|zero_point)$")
# A layer of experts holds two projections, whose parameters differ in this prefix.
PROJECTION = re.compile(r"(w\d+_)?")
MAIN = ("weight", "qweight", "weight_packed")


class QuantizedLoad(FullSizeLoad):
    """It stops once the tensors are in place, so memory plays no part.

    With `load_format="dummy"` the model is only built.
    """

    loader_modules = (*LOADER_MODULES, "bitsandbytes_loader")
    loaders = (*LOADERS, "BitsAndBytesModelLoader")

    def __init__(self, folder: Any, **options: Any) -> None:
        super().__init__(folder, **options)
        self.tracker: Guesser = Guesser()
        self.reads = EmptyReads(self.tracker)
        # The release's name for the quantization that it found.
        self.method: str | None = None
        self._stops_when_built = options.get("load_format") == "dummy"
        self._needed: dict[str, bool | None] = {}

    def report(self) -> dict[str, Any]:
        found: dict[str, Any] = {"method": self.method, "has_guessed": self.tracker.has_guessed}
        if self.stage == "done":
            found["quantized_layers"] = self.quantized_layers()
            found.update(gaps=self.gaps(), casts=self.casts())
        return {**super().report(), **found}

    def quantized_layers(self) -> list[str]:
        return [name for name, layer in self.model.named_modules() if _is_quantized(layer)]

    def unfilled(self) -> list[str]:
        """Those of quantized layers count only if the release needs them from the checkpoint."""
        if self.stage != "done" or self._stops_when_built:
            return []
        plain = [name for name in super().unfilled() if self._is_plain(name)]
        return [*(gap["parameter"] for gap in self.gaps()), *plain]

    def casts(self) -> dict[str, list[str]]:
        """The tensors that were copied between integers and floats, or to or from eight bits."""
        return {
            name: [str(dtype).removeprefix("torch.") for dtype in types]
            for (_, name), types in self.tracker.casts.items()
            if name.rpartition(".")[2] in MAIN
            if len({(dtype.is_floating_point, dtype.itemsize == 1) for dtype in types}) > 1
        }

    def gaps(self) -> list[dict[str, Any]]:
        """For each parameter that a quantized layer lacks, the checkpoint's modules that lack it."""
        return [
            {"parameter": name, "modules": sorted(modules), "is_sure": is_needed}
            for name, modules in self._lacking()
            if (is_needed := self._is_needed(name)) is not False
        ] + [
            {"parameter": f"{name}.quant_state", "modules": sorted(modules), "is_sure": True}
            for name, modules in self._stateless()
        ]

    def _watch(self) -> None:
        super()._watch()
        self._wrap(vllm.EngineArgs, "create_engine_config", self._configure)
        # For some models a release opens the processor's files just to learn that it needs none.
        settings, asking = vllm.config.ModelConfig, "_supports_multimodal_inputs"
        if self.options.get("language_model_only") and hasattr(settings, asking):
            self._wrap(settings, asking, lambda *given: False)

    def _configure(self, create: Callable[..., Any], *given: Any, **named: Any) -> Any:
        config = create(*given, **named)
        self.method = config.model_config.quantization
        return config

    def _layer_of(self, parameter: str) -> Any:
        return self.model.get_submodule(parameter.rpartition(".")[0])

    def _is_plain(self, parameter: str) -> bool:
        layer = self._layer_of(parameter)
        is_optional = _holds_cache_scales(layer) or CACHE_SCALE.search(parameter)
        return not (is_optional or _is_quantized(layer))

    def _feeders(self, parameter: str) -> set[str]:
        """The modules of the checkpoint whose tensors went into it."""
        sources = self.tracker.sources_of(self._parameters[parameter])
        return {name.rpartition(".")[0] for _, name in sources}

    def _lacking(self) -> Iterator[tuple[str, set[str]]]:
        """Padding leaves a part unwritten too, so a part is missed by who sent nothing."""
        for name in [] if self._stops_when_built else super().unfilled():
            if not _is_quantized(self._layer_of(name)):
                continue
            leaf = name.rpartition(".")[2]
            stem = name.removesuffix(PROJECTION.sub("", leaf, count=1))
            main = next((stem + end for end in MAIN if stem + end in self._parameters), name)
            feeders = self._feeders(name)
            if name != main:
                if not feeders or feeders < self._feeders(main):
                    yield name, self._feeders(main) - feeders
            elif not feeders or self._lacks_a_part(name, len(feeders)):
                yield name, set()

    def _lacks_a_part(self, name: str, count: int) -> bool:
        """Experts come one module each, or all in one or two."""
        weight = self._parameters[name]
        if weight.ndim > 2:
            return count > 2 and count % len(weight) > 0
        return count < len(getattr(self._layer_of(name), "output_sizes", ()))

    def _stateless(self) -> Iterator[tuple[str, set[str]]]:
        """bitsandbytes keeps the scales of each part in an attribute of the weight."""
        for name, weight in [] if self._stops_when_built else self.model.named_parameters():
            if getattr(weight, "use_bitsandbytes_4bit", False) and weight.ndim == 2:
                modules = self._feeders(name)
                if len(getattr(weight, "bnb_quant_state", ())) < len(modules):
                    read = [source for _, source in self.tracker.shapes if ".absmax" in source]
                    yield name, modules - {source.partition(".weight.")[0] for source in read}

    def _is_needed(self, name: str) -> bool | None:
        """None if the release could not be asked."""
        leaf = name.rpartition(".")[2]
        if VITAL.fullmatch(leaf) or not SPARABLE.fullmatch(leaf):
            return bool(VITAL.fullmatch(leaf))
        key = f"{pattern(name)} {type(self._layer_of(name).quant_method)}"
        if key not in self._needed:
            self._ask_about(name.rpartition(".")[0])
        return self._needed[key]

    def _ask_about(self, path: str) -> None:
        """Arrange a layer for its kernels, and see which parameters that reads or keeps."""
        layer, watcher = self.model.get_submodule(path), KernelSkipper()
        names = [name for name in self._parameters if name.rpartition(".")[0] == path]
        kind = type(layer.quant_method)
        for name in names:
            watcher.follow(("", name), self._parameters[name])
        try:
            with watcher:
                layer.quant_method.process_weights_after_loading(layer)
            held = [*layer.parameters(), *layer.buffers(), *vars(layer).values()]
            kept = set().union(*(watcher.sources_of(t) for t in held if torch.is_tensor(t)))
        except Exception:
            kept = None
        for name in names:
            is_kept = None if kept is None else ("", name) in kept
            # Some kernels leave these in place although their scheme has no use for them.
            if is_kept and "zero" in name.rpartition(".")[2]:
                is_kept = None
            elif name.endswith("g_idx"):
                is_kept = False
            self._needed[f"{pattern(name)} {kind}"] = watcher.is_read(("", name)) or is_kept


def _method_names(layer: Any) -> list[str]:
    method = vars(layer).get("quant_method") or layer._modules.get("quant_method")
    return [kind.__name__ for kind in type(method).__mro__] if method else []


def _holds_cache_scales(layer: Any) -> bool:
    return "BaseKVCacheMethod" in _method_names(layer)


def _is_quantized(layer: Any) -> bool:
    names = _method_names(layer)
    return bool(names) and not (_holds_cache_scales(layer) or "Unquantized" in " ".join(names))
