"""List a project's files, as the index serves them."""

import contextlib
import functools
import time
from dataclasses import asdict, dataclass
from datetime import datetime

import requests
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from vllm_compat.core import cache
from vllm_compat.core.files import digest
from . import http, settings
from .access import Index

LISTING_LIFETIME = 3600


@dataclass(frozen=True)
class IndexFile:
    filename: str
    url: str
    version: str
    requires_python: str | None
    uploaded: str | None
    size: int | None
    yanked: bool


@dataclass(frozen=True)
class Release:
    version: Version
    files: tuple[IndexFile, ...]

    @property
    def wheels(self) -> list[IndexFile]:
        return [file for file in self.files if file.filename.endswith(".whl")]

    @property
    def yanked(self) -> bool:
        return all(file.yanked for file in self.files)

    @property
    def uploaded(self) -> datetime | None:
        times = [file.uploaded for file in self.wheels or self.files if file.uploaded]
        return min(map(datetime.fromisoformat, times), default=None)


@functools.cache
def releases(project: str) -> dict[Version, Release]:
    """Return every release of `project`, oldest first, from the first index that has it."""
    name = canonicalize_name(project)
    listings = (_listing(index, name) for index in settings.configured().indexes)
    grouped: dict[Version, list[IndexFile]] = {}
    for file in next(filter(None, listings), []):
        with contextlib.suppress(InvalidVersion):
            grouped.setdefault(Version(file.version), []).append(file)
    return {version: Release(version, tuple(grouped[version])) for version in sorted(grouped)}


def release(project: str, version: str) -> Release:
    return releases(project)[Version(version)]


def _listing(index: Index, name: str) -> list[IndexFile]:
    url = f"{index.url.rstrip('/')}/{name}/"
    key = f"{name}-{digest(url)}"
    kept = cache.load("index", key)
    if kept is None or time.time() - kept["time"] > LISTING_LIFETIME:
        try:
            files = files_at(url, name)
        except http.IndexFailure as failure:
            if failure.code in index.ignored:
                # Kept as out of date: it serves offline, and a new login takes effect at once.
                cache.store("index", key, {"time": 0, "files": []})
                return []
            if kept is None:  # Offline, an old listing is better than none.
                raise
        else:
            cache.store("index", key, {"time": time.time(), "files": list(map(asdict, files))})
            return files
    return [IndexFile(**file) for file in kept["files"]]


def files_at(url: str, name: str) -> list[IndexFile]:
    """Return the files on a project's page, as it is now."""
    # Here, since importing it takes a quarter of a second that a kept listing does not need.
    from pypi_simple import ACCEPT_JSON_PREFERRED

    return http.fetch(url, functools.partial(_read_page, name), Accept=ACCEPT_JSON_PREFERRED) or []


def _read_page(name: str, response: requests.Response) -> list[IndexFile]:
    from pypi_simple import ProjectPage, UnsupportedContentTypeError

    try:
        page = ProjectPage.from_response(response, name)
    except (UnsupportedContentTypeError, ValueError) as error:
        raise requests.exceptions.ContentDecodingError from error
    return [
        IndexFile(
            file.filename,
            file.url,
            file.version,
            file.requires_python,
            file.upload_time.isoformat() if file.upload_time else None,
            file.size,
            file.is_yanked,
        )
        for file in page.packages
        if file.version
    ]
