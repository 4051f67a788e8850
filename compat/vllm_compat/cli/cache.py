"""Show or free the space that environments and downloads take."""

from __future__ import annotations

import argparse
import os
import shutil
import time
from pathlib import Path

from .. import cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", choices=("list", "prune", "clear"))
    add("--days", type=int, default=14, help="prune what was not used for this long (default: 14)")


def execute(arguments: argparse.Namespace) -> int:
    from .. import uv
    from ..environments import store
    from ..reports.terminal import table

    if arguments.action != "list":
        oldest = time.time() - (arguments.days * 86400 if arguments.action == "prune" else 0)
        for folder in store.folders():
            if store.last_used(folder) <= oldest:
                print(f"{'removed' if store.remove(folder) else 'in use, kept'}: {folder.name}")
        # Environments hold their own links to uv's files. uv waits for its other users itself.
        if (cache.root() / "uv" / "CACHEDIR.TAG").exists():
            uv.run("cache", "clean", "--cache-dir", cache.root() / "uv")
        for name in ("index", "sources", "verdicts") if arguments.action == "clear" else ():
            if (cache.root() / name / "CACHEDIR.TAG").exists():
                shutil.rmtree(cache.root() / name)
    rows = [["environment", "transformers", "size", "last used"]]
    for folder in store.folders():
        environment = store.read(folder)
        used = time.strftime("%Y-%m-%d", time.localtime(store.last_used(folder)))
        facts = (environment.packages["transformers"], used) if environment else ("half built", "")
        rows.append([folder.name, facts[0], _size([folder]), facts[1]])
    if len(rows) > 1:
        print(table(rows))
    print(f"{_size([cache.root() / name for name in cache.SECTIONS])} in {cache.root()}")
    return 0


def _size(folders: list[Path]) -> str:
    """Files that are linked into several environments count once."""
    walks = (entry for folder in folders for entry in os.walk(folder))
    files = (os.lstat(os.path.join(parent, name)) for parent, _, names in walks for name in names)
    return f"{sum({file.st_ino: file.st_size for file in files}.values()) / 1e9:.1f} GB"
