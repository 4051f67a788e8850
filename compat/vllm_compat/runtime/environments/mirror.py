"""Lay a source folder's Python over the release that is installed in its environment."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from vllm_compat.core.errors import HarnessError
from .. import system
from ..index.builds.build import Build, is_from_compiling

# Holds the label of what was laid last. A run that uses it holds a shared lock on this file.
MARKER = "source-label"


@contextlib.contextmanager
def mirrored(build: Build, environment: Path) -> Iterator[None]:
    """Keep the environment's package equal to the build's while this is held."""
    with open(environment / MARKER, "a+") as marker:
        marker.seek(0)
        if marker.read() != build.label:
            if not system.try_lock(marker):
                raise HarnessError("Another run is checking an earlier state of this folder.")
            marker.truncate(0)
            (packages,) = environment.glob("lib/python*/site-packages")
            _make_equal(packages, build.files)
            print(build.label, end="", file=marker, flush=True)
        system.lock_shared(marker)
        yield


def _make_equal(packages: Path, files: dict[str, bytes]) -> None:
    missing = dict(files)
    for parent, _, names in os.walk(packages / "vllm", topdown=False):
        if (folder := Path(parent)).name == "__pycache__":
            continue
        for path in (folder / name for name in names):
            name = path.relative_to(packages).as_posix()
            if files[name] == path.read_bytes() if name in files else is_from_compiling(name):
                missing.pop(name, None)
                continue
            # Never written over: other environments have links to the same file.
            path.unlink()
            for bytecode in folder.glob(f"__pycache__/{path.stem}.*"):
                bytecode.unlink()
        if not {*os.listdir(folder)} - {"__pycache__"}:  # It could still be imported.
            shutil.rmtree(folder)
    for name, content in missing.items():
        (packages / name).parent.mkdir(parents=True, exist_ok=True)
        (packages / name).write_bytes(content)
