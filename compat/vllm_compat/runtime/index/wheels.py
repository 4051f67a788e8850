"""Read single files out of a wheel on an index, by HTTP range, and keep them by content."""

import contextlib
import functools
import io
import os
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Collection
from typing import IO, Any, NamedTuple

import requests

from vllm_compat.core import cache
from vllm_compat.core.errors import HarnessError
from vllm_compat.core.files import digest, write_atomically
from . import http
from .projects import IndexFile

SOURCE_SUFFIXES = (".py", ".pyi", "/METADATA")
# Modules that are needed together tend to lie together, and a request costs more than its bytes.
READ_AHEAD = 2**18
TAIL = 2**16
MAX_MEMBER_BYTES = 64 * 2**20
# `zipfile` lets through whatever its seeks, decoders and decompressors raise.
UNREADABLE_ARCHIVE = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
)
LOCAL_HEADER = struct.Struct("<8xH16xHH")


class Member(NamedTuple):
    start: int
    end: int
    crc: int
    size: int


class RangeFile(io.RawIOBase):
    """A remote file that `zipfile` can seek in. Without ranges, it is downloaded whole.

    An absolute path in place of the address is read from the disk.
    """

    def __init__(self, url: str, size: int | None) -> None:
        self.url, self.size, self.position, self.downloaded = url, size, 0, 0
        self._spans: list[tuple[int, bytes]] = []
        self._whole: IO[bytes] | None = None
        if os.path.isabs(url):
            self._whole, self.size = open(url, "rb"), os.path.getsize(url)  # noqa: SIM115

    def close(self) -> None:
        if self._whole:
            self._whole.close()

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            if self.size is None:
                self._fetch(0, 1)
            assert self.size is not None
            self.span(max(self.size - TAIL, 0), self.size)
            offset += self.size
        self.position = offset + (self.position if whence == io.SEEK_CUR else 0)
        return self.position

    def read(self, size: int = -1) -> bytes:
        assert self.size is not None
        end = self.size if size < 0 else min(self.position + size, self.size)
        data = self.span(self.position, end)
        self.position += len(data)
        return data

    def span(self, start: int, end: int, fetch_to: int = 0) -> bytes:
        while self._whole is None and start < end:
            for first, data in self._spans:
                if first <= start and end <= first + len(data):
                    return data[start - first : end - first]
            self._fetch(start, max(end, fetch_to))
        if self._whole is None:
            return b""
        self._whole.seek(start)
        return self._whole.read(end - start)

    def _fetch(self, start: int, end: int) -> None:
        def keep(response: requests.Response) -> bool:
            if response.status_code == 206:
                if len(response.content) != end - start:
                    raise requests.exceptions.ChunkedEncodingError
                self.size = int(response.headers["Content-Range"].rpartition("/")[2])
                self._spans.append((start, response.content))
                self.downloaded += end - start
                return True
            whole = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as this object
            whole.writelines(response.iter_content(2**20))
            self._whole, self.size = whole, whole.tell()
            self.downloaded += self.size
            return True

        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        if not http.fetch(self.url, keep, **headers):
            raise HarnessError(f"Nothing is served at {self.url}.")


class RemoteWheel:
    def __init__(self, file: IndexFile) -> None:
        self.file = file
        self.remote = RangeFile(file.url, file.size)
        self._key = f"{file.filename}-{digest(file.url)}"

    @property
    def is_listed(self) -> bool:
        return (cache.root() / "sources" / f"{self._key}.json").exists()

    @functools.cached_property
    def _listing(self) -> dict[str, Any]:
        return self._members()

    def _members(self) -> dict[str, Any]:
        return cache.kept("sources", self._key, self._read_directory)

    @property
    def names(self) -> Collection[str]:
        """Python sources, metadata and compiled modules. The last cannot be read."""
        return self._listing.keys()

    @property
    def downloaded(self) -> int:
        return self.remote.downloaded

    def content_key(self, name: str) -> str:
        _, _, crc, size = self._listing[name]
        return f"{zlib.crc32(name.encode()):08x}{crc:08x}{size:x}"

    def read(self, name: str) -> bytes:
        key = self.content_key(name)
        path = cache.section("sources") / key[:2] / key
        try:
            return path.read_bytes()
        except FileNotFoundError:
            content = self._download(name, Member(*self._listing[name]))
            with contextlib.suppress(OSError):  # As in `cache.store`.
                write_atomically(path, content)
            return content

    def _read_directory(self) -> dict[str, Any]:
        try:
            archive = zipfile.ZipFile(self.remote)
        except UNREADABLE_ARCHIVE:
            raise HarnessError(f"The index served a damaged {self.file.filename}.") from None
        entries = sorted(archive.infolist(), key=lambda entry: entry.header_offset)
        ends = [entry.header_offset for entry in entries[1:]] + [archive.start_dir]
        return {
            entry.filename: Member(entry.header_offset, end, entry.CRC, entry.file_size)
            for entry, end in zip(entries, ends, strict=True)
            if entry.filename.endswith((*SOURCE_SUFFIXES, ".so"))
        }

    def _download(self, name: str, member: Member) -> bytes:
        nearby = (end for _, end, *_ in self._listing.values() if end <= member.start + READ_AHEAD)
        raw = self.remote.span(member.start, member.end, max(nearby, default=0))
        try:
            method, name_length, extra_length = LOCAL_HEADER.unpack_from(raw)
            body = raw[LOCAL_HEADER.size + name_length + extra_length :]
            if method == zipfile.ZIP_DEFLATED:
                body = zlib.decompressobj(-zlib.MAX_WBITS).decompress(body, MAX_MEMBER_BYTES)
        except (zlib.error, struct.error):
            body = b""
        if zlib.crc32(body[: member.size]) != member.crc:
            raise HarnessError(f"The index served a damaged {name} in {self.file.filename}.")
        return body[: member.size]
