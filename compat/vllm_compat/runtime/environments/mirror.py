"""Lay a source folder's Python over the release that is installed in its environment."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from vllm_compat.core.errors import HarnessError
from vllm_compat.core.files import building, write_atomically
from .. import system
from ..index.builds.build import Build, is_from_compiling
from .environment import SITE_PACKAGES

# Holds the label of what was laid last. A run that uses it holds a shared lock on this file.
MARKER = "source-label"
# Links to what compiling made for the release, which a folder may cover and uncover again.
SET_ASIDE = "from-compiling"


@contextlib.contextmanager
def mirrored(build: Build, environment: Path) -> Iterator[None]:
    """Keep the environment's package equal to the build's while this is held."""
    with open(environment / MARKER, "a+") as marker:
        marker.seek(0)
        if marker.read() != build.label:
            if not system.try_lock(marker):
                raise HarnessError("Another run is checking an earlier state of this folder.")
            marker.truncate(0)
            (packages,) = environment.glob(SITE_PACKAGES)
            _make_equal(packages, _set_aside(packages, environment / SET_ASIDE) | build.files)
            print(build.label, end="", file=marker, flush=True)
        system.lock_shared(marker)
        yield


def _set_aside(packages: Path, folder: Path) -> dict[str, Path]:
    """Return what compiling made for the release. It is linked into `folder` before the first edit."""
    with building(folder) as partial:
        if partial:
            for name, path in _files_below(packages, "vllm/**/*").items():
                if is_from_compiling(name) and path.suffix != ".pyc":
                    _link(path, partial / name)
    return _files_below(folder, "**/*")


def _files_below(folder: Path, pattern: str) -> dict[str, Path]:
    files = (path for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in files}


def _make_equal(packages: Path, files: Mapping[str, bytes | Path]) -> None:
    wanted = dict(files)
    for parent, _, names in os.walk(packages / "vllm", topdown=False):
        if (folder := Path(parent)).name == "__pycache__":
            continue
        for path in (folder / name for name in names):
            name = path.relative_to(packages).as_posix()
            if name in wanted and _holds(path, wanted[name]):
                del wanted[name]
                continue
            # Never written over: other environments have links to the same file.
            path.unlink()
            for bytecode in folder.glob(f"__pycache__/{path.stem}.*"):
                bytecode.unlink()
        if not {*os.listdir(folder)} - {"__pycache__"}:  # It could still be imported.
            shutil.rmtree(folder)
    for name, content in wanted.items():
        if isinstance(content, Path):
            _link(content, packages / name)
        else:
            write_atomically(packages / name, content)


def _holds(path: Path, content: bytes | Path) -> bool:
    return path.samefile(content) if isinstance(content, Path) else path.read_bytes() == content


def _link(file: Path, place: Path) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    os.link(file, place)
