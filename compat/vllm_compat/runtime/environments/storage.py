"""The environments that are kept: what they take on disk, and which go when room is short."""

import contextlib
import glob
import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from packaging.utils import canonicalize_name

from vllm_compat.core import cache
from vllm_compat.core.errors import UsageError
from .. import system
from .environment import Environment
from .resolve import LOCK, read_lock

Progress = Callable[[str], None]
# Written last, so a folder without it is half built.
RECORD = "environment.json"
CAP_VARIABLE = "VLLM_COMPAT_CACHE_GB"
DEFAULT_CAP_GB = 80


def folders() -> list[Path]:
    """List our environments, which are the folders with a lock file beside them."""
    locks = (cache.root() / "environments").glob("vllm-*.use")
    return sorted(lock.with_suffix("") for lock in locks if lock.with_suffix("").is_dir())


def read(folder: Path) -> Environment | None:
    try:
        environment = Environment(**json.loads((folder / RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    # Its base interpreter may have been removed, or the cache moved.
    is_whole = Path(environment.python).exists() and Path(environment.python).is_relative_to(folder)
    return environment if is_whole else None


def last_used(folder: Path) -> float:
    record = folder / RECORD
    return record.stat().st_mtime if record.exists() else 0


def size(tops: Iterable[Path]) -> int:
    """Count bytes on disk. A file that is linked into several environments counts once."""
    return sum(_sizes(tops).values())


def _sizes(tops: Iterable[Path]) -> dict[int, int]:
    sizes = {}
    for parent, _, names in (entry for top in tops for entry in os.walk(top)):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # Another run removed it.
                file = os.lstat(os.path.join(parent, name))
                blocks = getattr(file, "st_blocks", file.st_size)  # Windows gives none.
                sizes[file.st_ino] = min(file.st_size, blocks * 512)  # A trimmed binary is sparse.
    return sizes


def total_size() -> int:
    return size(cache.root() / name for name in cache.SECTIONS)


def cap() -> float:
    text = os.environ.get(CAP_VARIABLE) or str(DEFAULT_CAP_GB)
    if not text.replace(".", "", 1).isdecimal():
        raise UsageError(f"{CAP_VARIABLE} must be a number of gigabytes, not {text!r}.")
    return float(text) * 1e9


def make_room(needed: float, say: Progress) -> None:
    """Evict the least recently used until `needed` bytes more fit under the cap."""
    excess = total_size() + needed - cap()
    for folder in sorted(folders(), key=last_used):
        if excess > 0 and remove(folder):
            say(f"Removed {folder.name}, to keep the cache under {cap() / 1e9:g} GB")
            excess = total_size() + needed - cap()
    if excess > 0:
        say(f"What is in use takes the cache over its cap of {cap() / 1e9:g} GB")


def remove(folder: Path) -> bool:
    """Remove an environment. Return False, and remove nothing, if a run is using it."""
    with open(f"{folder}.use", "a") as in_use:
        if not system.try_lock(in_use):
            return False
        locked, files = _locked(folder), set(_sizes([folder]))
        (folder / RECORD).unlink(missing_ok=True)
        if folder.exists():
            shutil.rmtree(folder)
    _drop_downloads(locked.difference(*map(_locked, folders())), files)
    return True


def stored() -> set[tuple[str, str]]:
    """Return the packages, with their versions, that an environment has whole, and so uv has too."""
    return {
        pin
        for environment in filter(None, map(read, folders()))
        for pin in environment.packages.items()
        if pin[0] not in environment.trimmed
    }


def forget_downloads(pins: set[tuple[str, str]]) -> None:
    """Free what was removed from these packages, unless another environment has them whole."""
    if pins:
        _drop_downloads({(name, _public(version)) for name, version in pins - stored()}, set())


def _locked(folder: Path) -> set[tuple[str, str]]:
    """Return the packages of the lock file, which an environment has before it downloads any."""
    try:
        packages = read_lock(folder / LOCK)
    except (OSError, ValueError, KeyError):
        return set()
    return {(name, _public(package.get("version", ""))) for name, package in packages.items()}


def _drop_downloads(unwanted: set[tuple[str, str]], dropped: set[int]) -> None:
    """Remove these packages from uv's cache, whose unpacked wheels share the environments' files.

    uv itself can only forget all versions of a package at once. `dropped` has the inodes of files
    that were removed elsewhere.
    """
    if not cache.is_ours("uv"):
        return
    downloads = cache.root() / "uv"
    # Unlike pathlib's, this glob passes over a folder that another run removes meanwhile.
    for found in glob.glob("archive-*/*/*.dist-info", root_dir=downloads):
        info = downloads / found
        name, _, version = info.stem.rpartition("-")
        if (canonicalize_name(name), _public(version)) in unwanted:
            # In one step, because uv fetches a missing wheel again but trusts a partial one.
            discarded = info.parent.with_name(f"{info.parent.name}.discarded")
            with contextlib.suppress(FileNotFoundError):
                info.parent.rename(discarded)
                dropped.update(file.lstat().st_ino for file in discarded.rglob("*"))
                shutil.rmtree(discarded, ignore_errors=True)
    # uv also links each file into a store by content, where the last link would keep it on disk.
    for found in glob.glob("files-*/*/*", root_dir=downloads) if dropped else ():
        with contextlib.suppress(FileNotFoundError):
            status = (downloads / found).lstat()
            if status.st_ino in dropped and status.st_nlink == 1:
                (downloads / found).unlink()


def _public(version: str) -> str:
    return version.partition("+")[0]
