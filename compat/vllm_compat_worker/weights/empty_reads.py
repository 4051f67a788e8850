"""Make safetensors and `torch.load` hand out tensors without values.

The release still chooses the files, opens them, and walks through them by itself.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import zipfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import safetensors
import safetensors.torch
import torch

from .formats import DTYPES, Contents, Tensor, read_contents
from .tracking import NeedsValues, Source, Tracker

real_safe_open, real_load = safetensors.safe_open, torch.load
# bitsandbytes keeps a weight's settings as JSON in a tensor.
SETTINGS = re.compile(r"\.quant_state\.bitsandbytes__\w+$")


class EmptyReads:
    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self.opened: list[str] = []
        # The tensor that the loader is working on, from a file that it has not finished.
        self.current: Source | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as patches:
            patches.enter_context(mock.patch.object(torch, "load", self.load))
            for name, module in list(sys.modules.items()):
                if name.startswith(("vllm.", "safetensors")) and module is not None:
                    if vars(module).get("safe_open") is real_safe_open:
                        patches.enter_context(mock.patch.object(module, "safe_open", self.open))
            yield

    def open(self, path: Any, *arguments: Any, **options: Any) -> _Safetensors:
        self._begin(path)
        # The library judges the file. For numpy it maps it without reserving memory.
        real = real_safe_open(path, framework="numpy")
        return _Safetensors(self, path, real)

    def load(self, path: Any, map_location: Any = None, **options: Any) -> _StateDict:
        self._begin(path)
        contents = _contents(path)
        if contents.imports and options.get("weights_only") and zipfile.is_zipfile(path):
            # torch knows which of them it allows, and in this mode it runs none of the others.
            real_load(path, map_location="meta", weights_only=True)
        state = _StateDict(self, os.path.basename(path))
        state.update({name: self.empty(path, name, t) for name, t in contents.tensors.items()})
        state.update({name: {} for name in contents.other_keys})
        return state

    def empty(self, path: Any, name: str, tensor: Tensor) -> Any:
        dtype = getattr(torch, DTYPES[tensor.dtype][1])
        return self.tracker.new_tensor((os.path.basename(path), name), tensor.shape, dtype)

    def _begin(self, path: Any) -> None:
        self.opened.append(os.path.basename(path))
        self.current = None


class _Safetensors:
    def __init__(self, reads: EmptyReads, path: Any, real: Any) -> None:
        self._reads, self._path = reads, path
        self._tensors = _contents(path).tensors
        self.keys, self.metadata = real.keys, real.metadata
        self.offset_keys = getattr(real, "offset_keys", real.keys)

    def __enter__(self) -> _Safetensors:
        return self

    def __exit__(self, error_type: Any, *details: Any) -> None:
        if error_type is None:
            self._reads.current = None

    def get_tensor(self, name: str) -> Any:
        self._reads.current = os.path.basename(self._path), name
        if SETTINGS.search(name):
            return self._read(name)
        return self._reads.empty(self._path, name, self._tensors[name])

    def _read(self, name: str) -> Any:
        with open(self._path, "rb") as file:
            file.seek(self._tensors[name].start)
            data = file.read(self._tensors[name].size)
        if 0 in data:  # No text has that byte, so this part of the file was not fetched.
            raise NeedsValues(f"the loader needs the values of {name}")
        return torch.tensor(list(data), dtype=torch.uint8, device="cpu")

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._tensors}


class _StateDict(dict[str, Any]):
    def __init__(self, reads: EmptyReads, file: str) -> None:
        super().__init__()
        self._reads, self._file = reads, file

    def items(self) -> Any:
        for name, value in super().items():
            self._reads.current = self._file, name
            yield name, value
        self._reads.current = None


def _contents(path: Any) -> Contents:
    with open(path, "rb") as file:
        return read_contents(file, str(path))
