"""Builds that are wheels: one at a path or an address, or one from vLLM's index of its main branch."""

import dataclasses
import functools
import os
import re
import tarfile
import zipfile
from pathlib import Path
from urllib.parse import unquote, urlsplit

import requests
from packaging import tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from vllm_compat.core import cache
from vllm_compat.core.errors import HarnessError, UsageError
from vllm_compat.core.files import digest, missing_path
from .. import http, projects
from ..wheels import UNREADABLE_ARCHIVE, RangeFile
from .build import Build

INDEX_VARIABLE = "VLLM_COMPAT_WHEEL_INDEX"
INDEX_IN_SETUP = re.compile(rb"(https?://[\w.:-]+)/\{(?:base_)?commit\}/")


def of_wheel(place: str) -> Build:
    """Return the build in the wheel at an absolute path or an address."""
    if os.path.isabs(place):
        if not os.path.isfile(place):
            raise missing_path("wheel or folder", Path(place))
        return _read(place, Path(place).name, Path(place).as_uri())
    address = urlsplit(place)
    if "@" in address.netloc or address.query:
        # It would stand in every reproduction.
        raise UsageError(
            "A wheel's address may hold no login or token; download it, and name the file."
        )
    return _at_address(place)


@functools.cache
def _at_address(url: str) -> Build:
    return _read(url, unquote(urlsplit(url).path.rpartition("/")[2]), url)


def _read(place: str, filename: str, url: str) -> Build:
    try:
        project, version, *_ = parse_wheel_filename(filename)
    except InvalidWheelFilename:
        raise UsageError(
            f"{filename!r} is not named like a wheel, such as vllm-0.11.0-cp38-abi3-linux_x86_64.whl."
        ) from None
    if project != "vllm":
        raise UsageError(f"{filename!r} is a wheel of {project}, not of vLLM.")
    file = RangeFile(place, None)
    try:
        with zipfile.ZipFile(file) as archive:
            content = digest(url, [(entry.filename, entry.CRC) for entry in archive.infolist()])
    except UNREADABLE_ARCHIVE:
        raise UsageError(f"{filename!r} is not a readable wheel.") from None
    label = str(Version(f"{version.public}+wheel.{content[:8]}"))
    # Its list of files is kept under this name, and the place may hold another wheel tomorrow.
    named = "-".join(["vllm", label, *filename.split("-")[2:]])
    wheel = projects.IndexFile(named, place, label, None, None, file.size, yanked=False)
    return Build(label, url, label, (wheel,))


@functools.cache
def of_main_branch(commit: str) -> Build:
    """Return the wheel that vLLM's makers built of a commit, or of the last one for "nightly"."""
    index = (os.environ.get(INDEX_VARIABLE) or _makers_index()).rstrip("/")
    listed = projects.files_at(f"{index}/{commit}/vllm/", "vllm")
    wheels = [file for file in listed if file.filename.endswith(".whl")]
    if not wheels:
        raise HarnessError(
            f"vLLM's wheel index has no build of {commit}; it builds only commits of the main "
            "branch, some time after they land. A checkout works as a folder."
        )
    newest = max(Version(wheel.version) for wheel in wheels)
    label, platforms = str(newest), set(tags.platform_tags())
    wheels = [wheel for wheel in wheels if Version(wheel.version) == newest]
    # Any will do for reading, on a platform that has none.
    wheel = max(wheels, key=lambda wheel: any(name in wheel.filename for name in platforms))
    if not newest.local:  # A release's own commit has the release's number.
        label = str(Version(f"{newest}+commit.{digest(wheel.url)[:8]}"))
    return Build(label, wheel.url, label, (dataclasses.replace(wheel, version=label),))


def _makers_index() -> str:
    """Return the address from which the newest release's `setup.py` takes the wheel of a commit."""

    def address_in(response: requests.Response) -> str:
        with tarfile.open(fileobj=response.raw, mode="r|*") as archive:
            for member in archive:
                if member.name.partition("/")[2] == "setup.py" and (
                    file := archive.extractfile(member)
                ):
                    found = INDEX_IN_SETUP.search(file.read())
                    return found[1].decode() if found else ""
        return ""

    files = [file for release in projects.releases("vllm").values() for file in release.files]
    for source in [file for file in files if file.filename.endswith(".tar.gz")][-1:]:
        read = functools.partial(http.fetch, source.url, address_in)
        if address := cache.kept("sources", f"wheel-index-{digest(source.url)}", read):
            return address
    raise HarnessError(
        f"The newest vLLM does not say where its wheel index is; set {INDEX_VARIABLE}."
    )
