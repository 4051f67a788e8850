"""Free the cache's space. What others have put into its folders stays."""

import contextlib
import re
import shutil
import time
from pathlib import Path

from vllm_compat.core import cache
from vllm_compat_worker.private_caches import HUB_SECTION
from . import uv
from .environments import storage
from .environments.storage import Progress

# Each entry that we write ends in a digest, or is one that a killed run left half written.
DIGEST_NAME = r"(.+-)?[0-9a-f]{16,}(\.json|\.whl)?"
OUR_ENTRY = re.compile(rf"{DIGEST_NAME}|\.{DIGEST_NAME}\.\d+\.\d+|\.partial-\w+")
BY_FIRST_DIGITS = re.compile(r"[0-9a-f]{2}")
HUB_ENTRY = re.compile(r"[a-z]+--.+|blobs|\.locks|version\.txt")
UV_ENTRY = re.compile(
    r"(archive|binaries|builds|built-wheels|environments|flat-index|git|interpreter|osv|python"
    r"|sdists|simple|wheels)-v\d+|\.gitignore|\.lock|\.tmp\w+"
)


def prune(days: int, say: Progress) -> None:
    _remove_environments(time.time() - days * 86400, say)
    if not storage.folders():
        _empty("uv", UV_ENTRY)
    # This keeps the downloads that environments share. It would remove what it does not know.
    elif cache.is_ours("uv") and all(UV_ENTRY.fullmatch(path.name) for path in _entries("uv")):
        uv.run(
            "cache", "prune", "--cache-dir", cache.root() / "uv", settings={"UV_LOCK_TIMEOUT": "1"}
        )


def clear(say: Progress) -> None:
    _remove_environments(time.time(), say)
    for name in ("index", "verdicts"):
        _empty(name, OUR_ENTRY)
    if storage.folders():
        say("in use, kept: downloads and exports")
    else:
        _empty("uv", UV_ENTRY)
        _empty("sources", OUR_ENTRY)
        _empty(HUB_SECTION, HUB_ENTRY)


def _remove_environments(unused_since: float, say: Progress) -> None:
    for folder in storage.folders():
        if storage.last_used(folder) <= unused_since:
            say(f"{'removed' if storage.remove(folder) else 'in use, kept'}: {folder.name}")


def _entries(section: str) -> list[Path]:
    return [path for path in (cache.root() / section).iterdir() if path.name != cache.TAG_FILE]


def _empty(section: str, ours: re.Pattern[str]) -> None:
    if cache.is_ours(section):
        _remove_matching(_entries(section), ours)


def _remove_matching(paths: list[Path], ours: re.Pattern[str]) -> None:
    for path in paths:
        is_folder = path.is_dir() and not path.is_symlink()
        if is_folder and BY_FIRST_DIGITS.fullmatch(path.name):
            _remove_matching(list(path.iterdir()), ours)
            with contextlib.suppress(OSError):
                path.rmdir()
        elif ours.fullmatch(path.name):
            if is_folder:
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
