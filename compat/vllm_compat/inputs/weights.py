"""A checkpoint's weight files: which are its own, the tensors in them, and samples of those."""

from __future__ import annotations

import collections
import functools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from vllm_compat.core.errors import Untested, UsageError
from vllm_compat.core.files import read_json_object
from vllm_compat_worker.weights.formats import Contents, DamagedFile, Tensor, read_contents
from vllm_compat_worker.weights.names import lora_pairs, renamed
from vllm_compat_worker.weights.values import Span, are_alike, windows
from .file_kinds import SHARD, TRAINING_STATE, of_first_format
from .hub_ranges import HubFiles
from .models import Model

Shapes = dict[str, list[int]]
# A local checkpoint's samples share this many values, in this many windows for each tensor.
LOCAL_VALUES, LOCAL_WINDOWS = 32 * 2**20, 8
# On the hub each tensor costs a request, for its first and last values.
HUB_WINDOW_VALUES, MAX_HUB_TENSORS = 512, 4000
COMPARED_WINDOWS = 64
CHUNK_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Stored:
    """A tensor, under the name that it has in its file."""

    file: str
    name: str
    tensor: Tensor


class Weights:
    def __init__(self, model: Model) -> None:
        assert model.folder is not None
        self.model = model
        self.folder = model.folder_with_weights() if model.real_weights else model.folder
        self.remote: HubFiles | None = None
        self.contents: dict[str, Contents] = {}
        self.damage: dict[str, str] = {}
        self.files = self._list_files()
        for name in self.files:
            self._read(name)
        if self.remote:
            self.remote.save()

    @functools.cached_property
    def index_name(self) -> str:
        return f"{self._single_name}.index.json"

    @functools.cached_property
    def indexed_files(self) -> list[str]:
        """The files that the index names. An index that cannot be read names none."""
        try:
            mapping = read_json_object(self.folder / self.index_name, "index").get("weight_map")
        except UsageError:
            return []
        return sorted(set(map(str, mapping.values()))) if isinstance(mapping, dict) else []

    @functools.cached_property
    def own_files(self) -> list[str]:
        """The files that the checkpoint was saved as, whether or not each is still there."""
        present, indexed = set(self.files), self.indexed_files
        if indexed and present.issuperset(indexed):
            # An index may have lost a shard that is still there.
            shard = SHARD.fullmatch(indexed[0])
            return sorted({*indexed, *(_all_shards(shard, present) if shard else ())} & present)
        if self._single_name in present:
            return [self._single_name]
        series: dict[tuple[str, str], list[str]] = {}
        for shard in filter(None, map(SHARD.fullmatch, self.files)):
            series[shard["stem"], shard["count"]] = _all_shards(shard, present)
        choices = [*([indexed] if present.intersection(indexed) else []), *series.values()]
        if choices:
            return max(
                choices, key=lambda files: (present.issuperset(files), self._last_written(files))
            )
        return [name for name in self.files if not TRAINING_STATE.match(name)]

    @functools.cached_property
    def tensors(self) -> dict[str, Stored]:
        """The checkpoint's own tensors, by the names that they have after the model's repair."""
        found = {
            name: Stored(file, name, tensor)
            for file in self.own_files
            if file in self.contents
            for name, tensor in self.contents[file].tensors.items()
        }
        if (repair := self.model.repair) is None:
            return found
        found = {renamed(name, repair.renames): stored for name, stored in found.items()}
        gone = {renamed(name, repair.renames) for name in repair.dropped}
        if repair.lora_scale:
            gone.update(name for pair in lora_pairs(found).values() for name in pair.values())
        return {name: stored for name, stored in found.items() if name not in gone}

    @property
    def shapes(self) -> Shapes:
        return {name: list(stored.tensor.shape) for name, stored in self.tensors.items()}

    def find(self, file: str, name: str) -> Stored | None:
        """Return the tensor that a loader read. After a repair `file` is ours, so only `name` counts."""
        if self.model.repair:
            return self.tensors.get(name)
        tensor = self.contents[file].tensors.get(name) if file in self.contents else None
        return Stored(file, name, tensor) if tensor else None

    def prepare_samples(self, wanted: list[Stored]) -> list[Stored]:
        """Return those that can be sampled within the limit on requests."""
        if self.remote is None:
            return wanted
        # Experts come by the thousand, so the rare kinds of tensor go first.
        kinds = collections.Counter(stored.tensor.shape for stored in wanted)
        wanted = sorted(wanted, key=lambda stored: kinds[stored.tensor.shape])[:MAX_HUB_TENSORS]
        spans: dict[str, list[Span]] = collections.defaultdict(list)
        for stored in wanted:
            spans[stored.file] += self._windows(stored.tensor)
        self.remote.prefetch(spans)
        return wanted

    def values(self, stored: Stored) -> Iterator[tuple[Span, bytes]]:
        """Yield samples of the tensor's bytes, or with real weights all of them."""
        return self._read_spans(stored.file, self._windows(stored.tensor))

    def are_alike(self, first: Stored, second: Stored, of: Weights | None = None) -> bool:
        """Whether samples show the same numbers in both. `second` may be `of` another checkpoint."""
        other = of or self
        count = 2 if self.remote or other.remote else COMPARED_WINDOWS
        return first.tensor.shape == second.tensor.shape and are_alike(
            self.samples(first, count),
            first.tensor.dtype,
            other.samples(second, count),
            second.tensor.dtype,
        )

    def samples(self, stored: Stored, count: int = 2) -> bytes:
        """Return a few values, from the same places in every tensor of its shape."""
        spans = windows(stored.tensor, count, HUB_WINDOW_VALUES)
        return b"".join(data for _, data in self._read_spans(stored.file, spans))

    def _read_spans(self, name: str, spans: list[Span]) -> Iterator[tuple[Span, bytes]]:
        with self._open(name) as file:
            for start, size in spans:
                file.seek(start)
                yield (start, size), file.read(size)

    def _windows(self, tensor: Tensor) -> list[Span]:
        if self.remote:
            return windows(tensor, 2, HUB_WINDOW_VALUES)
        if not self.model.real_weights:
            share = LOCAL_VALUES // LOCAL_WINDOWS // max(len(self.tensors), 1)
            return windows(tensor, LOCAL_WINDOWS, max(share, 64))
        end = tensor.start + tensor.size
        return [(at, min(CHUNK_BYTES, end - at)) for at in range(tensor.start, end, CHUNK_BYTES)]

    @property
    def _single_name(self) -> str:
        is_pickled = bool(self.files) and not self.files[0].endswith(".safetensors")
        if self.model.is_adapter:
            return "adapter_model.bin" if is_pickled else "adapter_model.safetensors"
        return "pytorch_model.bin" if is_pickled else "model.safetensors"

    def _list_files(self) -> list[str]:
        """Return the weight files. Those of the hub that are not at hand are read by range."""
        model = self.model
        if model.real_weights or not (model.on_hub and model.snapshot):
            return of_first_format(os.listdir(self.folder))
        files = [n for n in of_first_format(model.file_names()) if not TRAINING_STATE.match(n)]
        if not all((self.folder / name).exists() for name in files):
            self.remote = HubFiles(model.source, model.snapshot.commit.id, files)
        return files

    def _read(self, name: str) -> None:
        try:
            with self._open(name) as file:
                self.contents[name] = read_contents(file, name)
        except DamagedFile as damage:
            self.damage[name] = str(damage)
        except FileNotFoundError:
            self.damage[name] = "is a link to a file that is not there"
        except IsADirectoryError:
            self.damage[name] = "is a folder"
        except OSError as error:
            raise Untested(
                f"Cannot read {name} of {self.model.source}: {error.strerror}."
            ) from None

    def _open(self, name: str) -> IO[bytes]:
        if self.remote:
            return cast("IO[bytes]", self.remote.files[name])
        return open(self.folder / name, "rb")

    def _last_written(self, files: list[str]) -> float:
        """Return when the last of these files was written."""
        paths = [self.folder / name for name in files]
        return max((path.stat().st_mtime for path in paths if path.exists()), default=0)


def shapes_in(path: Path) -> Shapes:
    with open(path, "rb") as file:
        tensors = read_contents(file, path.name).tensors
    return {name: list(tensor.shape) for name, tensor in tensors.items()}


def _all_shards(shard: re.Match[str], present: set[str]) -> list[str]:
    def name(number: int) -> str:
        padded = str(number).zfill(len(shard["number"]))
        return f"{shard['stem']}-{padded}-of-{shard['count']}{shard['suffix']}"

    count = int(shard["count"])
    if name(0) not in present:
        return [name(number) for number in range(1, count + 1)]
    # Some writers count from 0, and of those some name the last shard in place of the total.
    return [name(number) for number in range(count + (name(count) in present))]
