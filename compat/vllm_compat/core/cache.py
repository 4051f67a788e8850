"""Where things are kept between runs."""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

from .files import write_atomically

T = TypeVar("T")
SECTIONS = ("environments", "uv", "index", "sources", "verdicts")
# Marks a folder as one that backups may skip. uv's own tag lacks the newline.
TAG_FILE, TAG = "CACHEDIR.TAG", "Signature: 8a477f597d28d172789f06886806bc55\n"


def root() -> Path:
    chosen = os.environ.get("VLLM_COMPAT_CACHE")
    return Path(chosen).absolute() if chosen else platformdirs.user_cache_path("vllm-compat")


def section(name: str) -> Path:
    folder = root() / name
    if not folder.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / TAG_FILE).write_text(TAG, newline="\n")
    return folder


def is_ours(name: str) -> bool:
    """The cache may have been pointed at a folder that had such a section already."""
    try:
        return (root() / name / TAG_FILE).read_bytes() == TAG.encode()
    except OSError:
        return False


def load(name: str, key: str) -> Any:
    try:
        return json.loads((root() / name / f"{key}.json").read_bytes())
    except (OSError, ValueError):
        return None


def store(name: str, key: str, value: Any) -> None:
    with contextlib.suppress(OSError):  # A full cache must not cost a verdict that is at hand.
        write_atomically(section(name) / f"{key}.json", json.dumps(value))


def kept(name: str, key: str, make: Callable[[], T]) -> T:
    """Return what is stored under `key`, and else store and return what `make` gives."""
    value: T | None = load(name, key)
    if value is None:
        store(name, key, value := make())
    return value


def worker_folder() -> Path:
    return Path(__file__).parents[2] / "vllm_compat_worker"


@functools.cache
def source_digest(folder: Path) -> str:
    content = hashlib.sha256()
    for file in sorted([*folder.rglob("*.py"), *folder.rglob("*.toml")]):
        content.update(file.read_bytes())
    return content.hexdigest()[:16]


def harness_digest() -> str:
    """Changes with our code, so that no verdict outlives the code that gave it."""
    return source_digest(Path(__file__).parents[1]) + source_digest(worker_folder())
