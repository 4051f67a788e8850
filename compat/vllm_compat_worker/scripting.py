"""What a reproduction does in the host's place."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from . import private_caches
from .crashes import root_cause

RUN_PICKLED = """
import pathlib, pickle, sys
function, given, named = pickle.load(sys.stdin.buffer)
pathlib.Path(sys.argv[1]).write_bytes(pickle.dumps(function(*given, **named)))
"""
_scratch: list[tempfile.TemporaryDirectory[str]] = []


def new_folder(copy_of: Path | None = None) -> Path:
    """A folder that goes when the script ends."""
    _scratch.append(tempfile.TemporaryDirectory())
    folder = Path(_scratch[-1].name)
    if copy_of:
        shutil.copytree(copy_of, folder, dirs_exist_ok=True)
    return folder


@functools.cache
def use_private_caches() -> Path:
    """Spare the user's own caches, and return the hub cache: vllm-compat's, or a temporary one."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vllm-compat")
    kept = Path(os.environ.get("VLLM_COMPAT_CACHE") or usual, private_caches.HUB_SECTION)
    hub_cache = kept.absolute() if kept.is_dir() else new_folder()
    os.environ.update(private_caches.private_variables(hub_cache, new_folder()))
    return hub_cache


def from_hub(repository: str, files: dict[str, list[str]]) -> Path:
    """Return a folder with these files of a hub repository, which are given by commit."""
    return private_caches.download(repository, files, use_private_caches())


def in_overlay(folder: str, pins: list[str]) -> Callable[..., Any]:
    """Return a way to call a probe in another process, where `pins` replace the environment's."""
    if not Path(folder).is_dir():
        folder = str(new_folder())
        install = ["uv", "pip", "install", "--no-deps", "--python", sys.executable, "--target"]
        subprocess.run([*install, folder, *pins], check=True)

    def call(function: Callable[..., Any], *given: Any, **named: Any) -> Any:
        result = new_folder() / "result"
        places = [folder, str(Path(__file__).parents[1])]
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join(places)}
        command = [sys.executable, "-c", RUN_PICKLED, str(result)]
        subprocess.run(
            command, input=pickle.dumps((function, given, named)), env=variables, check=True
        )
        return pickle.loads(result.read_bytes())

    return call


@contextlib.contextmanager
def showing_root_cause() -> Iterator[None]:
    """End with the error that the finding names, whatever has wrapped it."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        cause = root_cause(error)
        sys.exit("".join(traceback.format_exception_only(type(cause), cause)).strip())
