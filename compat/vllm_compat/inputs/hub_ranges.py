"""Read parts of a hub repository's files by range, and keep what was fetched."""

import base64
import concurrent.futures
import functools
import io
import itertools
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests

from vllm_compat.core import cache
from vllm_compat.core.files import digest, write_atomically
from vllm_compat.runtime.index import http
from . import hub

BLOCK = 2048
THREADS = 8


class HubFile(io.RawIOBase):
    """A file that fetches each block when it is first read."""

    def __init__(self, repository: str, revision: str, name: str, kept: dict[str, Any]) -> None:
        self.repository, self.revision, self.name = repository, revision, name
        pieces = kept.get("pieces", {}).items()
        self.blocks = {int(start) // BLOCK: base64.b64decode(piece) for start, piece in pieces}
        self.length: int = kept["length"] if kept else self._metadata.size
        self._position = 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.length)[whence]
        if self._position < 0:
            raise OSError("a position before the start of the file")
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = max(min(len(buffer), self.length - self._position), 0)
        span = self._position, size
        for run in self.missing([span]):
            self.fetch(run)
        data = b"".join(self.blocks[number] for number in _blocks_of(*span))
        buffer[:size] = data[self._position % BLOCK :][:size]
        self._position += size
        return size

    def close(self) -> None:
        """Do nothing, so that the fetched blocks serve the next reader too."""

    def missing(self, spans: Iterable[tuple[int, int]]) -> list[range]:
        """Return the runs of blocks that these spans still need. Each takes one request."""
        wanted = sorted({n for span in spans for n in _blocks_of(*span)} - self.blocks.keys())
        groups = itertools.groupby(enumerate(wanted), key=lambda pair: pair[1] - pair[0])
        runs = ([number for _, number in group] for _, group in groups)
        return [range(run[0], run[-1] + 1) for run in runs]

    def fetch(self, run: range) -> None:
        start, end = run.start * BLOCK, min(run.stop * BLOCK, self.length)
        location = self._metadata.location
        data = hub.read_weights(self.repository, lambda: _get(location, start, end))
        self.blocks.update({n: data[n * BLOCK - start :][:BLOCK] for n in run})

    @functools.cached_property
    def _metadata(self) -> Any:
        """The file's size and address. Ranges from there do not count against the hub's limit."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self.repository, self.name, revision=self.revision)
        return hub.read_weights(self.repository, lambda: get_hf_file_metadata(url))


class HubFiles:
    """Some files of one revision. `record` has the format that `write_fetched_ranges` reads."""

    def __init__(self, repository: str, revision: str, names: list[str]) -> None:
        key = f"ranges-{digest(repository, revision, BLOCK)}"
        self.record: Path = cache.section("index") / f"{key}.json"
        kept = cache.load("index", key) or {}
        self.files = {n: HubFile(repository, revision, n, kept.get(n, {})) for n in names}

    def prefetch(self, spans: dict[str, list[tuple[int, int]]]) -> None:
        files = [self.files[name] for name in spans]
        runs = [(file, run) for file in files for run in file.missing(spans[file.name])]
        pool = concurrent.futures.ThreadPoolExecutor(THREADS)
        try:
            list(pool.map(lambda pair: HubFile.fetch(*pair), runs))
        finally:
            pool.shutdown(cancel_futures=True)
            self.save()

    def save(self) -> None:
        record = {
            name: {
                "length": file.length,
                "pieces": {n * BLOCK: base64.b64encode(b).decode() for n, b in file.blocks.items()},
            }
            for name, file in self.files.items()
        }
        write_atomically(self.record, json.dumps(record))


def _blocks_of(start: int, size: int) -> range:
    return range(start // BLOCK, (start + size - 1) // BLOCK + 1) if size else range(0)


def _get(location: str, start: int, end: int) -> bytes:
    from huggingface_hub import constants
    from huggingface_hub.utils._headers import build_hf_headers

    headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    if urlsplit(location).netloc == urlsplit(constants.ENDPOINT).netloc:  # The token stays there.
        headers.update(build_hf_headers())
    with http.session().get(location, headers=headers, timeout=http.TIMEOUT, stream=True) as reply:
        # A server that ignores the range would send gigabytes.
        if reply.status_code != 206:
            raise requests.HTTPError(response=reply)
        if len(reply.content) != end - start:
            raise requests.ConnectionError
        return bytes(reply.content)
