"""Follow a checkpoint's tensors into a model's parameters, on the meta device."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Source = tuple[str, str]  # A file's name and a tensor's.
Region = tuple[int, tuple[int, ...], tuple[int, ...]]  # A view's offset, shape and strides.
aten = torch.ops.aten


class NeedsValues(Exception):
    """The loader computes with the weights, which the meta device does not have."""


class Tracker(TorchDispatchMode):  # type: ignore[misc]
    """Sees every torch operation. A loader's own list of what it loaded would miss a part of a
    fused parameter, and older releases keep none."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: dict[Source, tuple[int, ...]] = {}
        self.placed: set[Source] = set()
        # Pairs of sources that went to one place: the one that was lost, and the one that stays.
        self.overwritten: list[tuple[Source, Source]] = []
        # For each source that was copied as it is into another type, the two types.
        self.casts: dict[Source, tuple[Any, Any]] = {}
        self._storages: dict[int, Any] = {}
        self._originals: dict[int, Source] = {}
        self._sources: dict[int, set[Source]] = defaultdict(set)
        self._read: dict[Source, set[Region]] = defaultdict(set)
        self._written: dict[int, dict[Region, tuple[int, set[Source]]]] = defaultdict(dict)
        # A tensor of one value is loaded with `fill_(tensor.item())`. This is where that came from.
        self._last_item: set[Source] = set()

    def new_tensor(self, source: Source, shape: tuple[int, ...], dtype: Any) -> Any:
        return self.follow(source, torch.empty(shape, dtype=dtype, device="meta"))

    def follow(self, source: Source, tensor: Any) -> Any:
        self.shapes[source] = tuple(tensor.shape)
        self._originals[self._key(tensor)] = source
        self._sources[self._key(tensor)] = {source}
        return tensor

    def shape_of(self, name: str) -> list[int]:
        return next(list(shape) for source, shape in self.shapes.items() if source[1] == name)

    def has_values(self, name: str) -> bool:
        return any(source[1] == name and all(shape) for source, shape in self.shapes.items())

    def sources_of(self, tensor: Any) -> set[Source]:
        return self._sources.get(self._key(tensor), set())

    def is_filled(self, parameter: Any) -> bool:
        if not self.sources_of(parameter):
            return bool(parameter.numel() == 0)
        written = self._written.get(self._key(parameter))
        # With no writes, the loader put the tensor itself in the parameter's place.
        return not written or sum(count for count, _ in written.values()) >= parameter.numel()

    def is_read(self, source: Source) -> bool:
        return bool(self._read.get(source))

    def is_read_in_part(self, source: Source) -> bool:
        read = sum(math.prod(shape) for _, shape, _ in self._read.get(source, ()))
        return 0 < read < math.prod(self.shapes[source])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func.is_view:
            return func(*args, **kwargs)
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        for tensor in inputs:
            if original := self._originals.get(self._key(tensor)):
                self._read[original].add(_region(tensor))
        if func is aten.copy_.default:
            return self._copy(*args[:2])
        if func is aten._local_scalar_dense.default and self._key(args[0]) in self._originals:
            self._last_item = self.sources_of(args[0])
            return 1.0 if args[0].is_floating_point() else 1
        if func.overloadpacket in (aten.fill_, aten.zero_):
            self._fill(args[0])
        if not any(tensor.is_meta for tensor in inputs):
            return func(*args, **kwargs)
        result = self._run_without_values(func, args, kwargs)
        sources = set().union(*map(self.sources_of, inputs))
        for output in tree_leaves(result):
            if isinstance(output, torch.Tensor):
                self._sources[self._key(output)] |= sources
        return result

    def _copy(self, target: Any, source: Any) -> Any:
        # The meta device checks no sizes here. These two raise as a real copy would.
        torch.broadcast_tensors(target, source)
        source.expand(target.shape)
        sources, written = self.sources_of(source), self._written[self._key(target)]
        _, earlier = written.get(_region(target), (0, set()))
        if len(earlier) == len(sources) == 1 and earlier != sources:
            self.overwritten.append((min(earlier), min(sources)))
        if source.dtype != target.dtype and self._key(source) in self._originals:
            self.casts[self._originals[self._key(source)]] = source.dtype, target.dtype
        # One row that is spread over many has not filled them.
        written[_region(target)] = min(target.numel(), source.numel()), set(sources)
        self._sources[self._key(target)] |= sources
        self.placed |= sources
        return target if source.is_meta else target.copy_(source)

    def _fill(self, target: Any) -> None:
        """With no item just read, this is padding."""
        sources, self._last_item = self._last_item, set()
        self._written[self._key(target)].setdefault(_region(target), (target.numel(), set(sources)))
        self._sources[self._key(target)] |= sources
        self.placed |= sources

    def _run_without_values(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is aten.is_pinned.default:
            return True
        if func is aten._to_copy.default:  # A move to another device needs the values.
            kwargs.update(device=torch.device("meta"), pin_memory=None)
        try:
            return func(*args, **kwargs)
        except (NotImplementedError, RuntimeError) as error:
            if isinstance(error, NotImplementedError) or "meta" in str(error).lower():
                raise NeedsValues(f"{func} needs the weights' values") from None
            raise

    def _key(self, tensor: Any) -> int:
        storage = tensor.untyped_storage()
        # Kept alive, or a later storage could take the same address.
        self._storages.setdefault(storage._cdata, storage)
        return int(storage._cdata)


class Guesser(Tracker):
    """Answers no where a loader asks something of the values, as when it compares two scales."""

    has_guessed = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            if args[0].dtype is torch.bool:
                self.has_guessed = True
                return False
        return super().__torch_dispatch__(func, types, args, kwargs)


class KernelSkipper(Tracker):
    """Passes over the compiled kernels that only write into tensors which they are given.

    A single value reads as 1, since only the sizes of the results matter.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "aten" and not func._schema.returns:
            return None
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            return torch.ones((), dtype=args[0].dtype, device="cpu").item()
        return super().__torch_dispatch__(func, types, args, kwargs)


def _region(tensor: Any) -> Region:
    return tensor.storage_offset(), tuple(tensor.shape), tuple(tensor.stride())
