"""Keep what a check or a reproduction downloads out of the caches of the user's own programs.

The hub's client moves `refs/main` to whatever it fetched last, and an offline server then loads
that. So downloads go to a hub cache of ours, which has links to the files that the user has.
"""

from __future__ import annotations

import contextlib
import filecmp
import glob
import hashlib
import os
import shutil
import uuid
from pathlib import Path

HUB_SECTION = "hub-downloads"
# Some libraries prefer these to HF_HUB_CACHE. The folders have the same layout.
LIBRARY_CACHES = ("TRANSFORMERS_CACHE", "SENTENCE_TRANSFORMERS_HOME")
# vLLM refuses a settings file that is a link out of the model's folder, so only weights are linked.
MAX_COPIED_BYTES = 64 * 2**20


def private_variables(hub_cache: Path, scratch: Path) -> dict[str, str]:
    """Return the variables that send the downloads and caches of vLLM's libraries to our folders."""
    link_users_files(hub_cache, "*--*")
    hub_variables = ["HF_HUB_CACHE", *filter(os.environ.get, LIBRARY_CACHES)]
    others = ("HF_MODULES_CACHE", "OUTLINES_CACHE_DIR", "VLLM_CACHE_ROOT")
    return {
        **dict.fromkeys(hub_variables, str(hub_cache)),
        **{name: str(scratch / name.lower()) for name in others},
    }


def users_hub_caches() -> list[Path]:
    """Return the hub caches of the user's programs. The hub client's own comes last."""
    get = os.environ.get
    home = get("HF_HOME") or os.path.join(get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    usual = get("HF_HUB_CACHE") or get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    folders = [*filter(None, map(get, LIBRARY_CACHES)), usual]
    return [Path(os.path.expandvars(os.path.expanduser(folder))) for folder in folders]


def repository_folder(repository: str) -> str:
    return f"models--{repository.replace('/', '--')}"


def link_users_files(hub_cache: Path, repositories: str) -> None:
    """Give `hub_cache` what the user has of the repositories whose folders match this pattern."""
    for path in _files(hub_cache, repositories):
        if not os.path.exists(path):  # The user has deleted what it led to.
            path.unlink(missing_ok=True)
    for users_cache in users_hub_caches():
        for path in _files(users_cache, repositories):
            name = path.relative_to(users_cache)
            with contextlib.suppress(OSError):  # The file is then downloaded, if it is needed.
                # The hub's client writes into these, and so would write through a link.
                if name.parts[1] in ("refs", ".no_exist"):
                    _place(path, hub_cache / name, as_copy=True)
                elif name.parts[1] in ("snapshots", "blobs") and path.suffix != ".incomplete":
                    _place(path, hub_cache / name)


def download(repository: str, files: dict[str, list[str]], hub_cache: Path) -> Path:
    """Return a folder that has these files, given by commit. Only missing ones are fetched."""
    stored = hub_cache / repository_folder(repository)
    link_users_files(hub_cache, stored.name)
    folder = stored / "assembled" / hashlib.sha256(repr(files).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    for commit, names in files.items():
        snapshot = stored / "snapshots" / commit
        if missing := [glob.escape(name) for name in names if not (snapshot / name).exists()]:
            from huggingface_hub import snapshot_download

            snapshot_download(
                repository, revision=commit, allow_patterns=missing, cache_dir=hub_cache
            )
        for name in names:
            # This raises where the client could not reach the hub, and handed back a part.
            size = (snapshot / name).stat().st_size
            _place(snapshot / name, folder / name, as_copy=size <= MAX_COPIED_BYTES)
    return folder


def _files(cache: Path, repositories: str) -> list[Path]:
    walks = (entry for top in cache.glob(repositories) for entry in os.walk(top))
    return [Path(parent, name) for parent, _, names in walks for name in names]


def _place(source: Path, target: Path, as_copy: bool = False) -> None:
    """Make `target` a link to `source` or a copy, in one step, since other runs may be reading it."""
    source = source.resolve(strict=True)
    if target.exists() and (filecmp.cmp if as_copy else os.path.samefile)(source, target):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}")
    (shutil.copyfile if as_copy else os.symlink)(source, partial)
    partial.replace(target)
