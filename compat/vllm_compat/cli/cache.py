"""Show or free the space that environments and downloads take."""

from __future__ import annotations

import argparse
import time

from .. import cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", choices=("list", "prune", "clear"))
    add("--days", type=int, default=14, help="prune what was not used for this long (default: 14)")


def execute(arguments: argparse.Namespace) -> int:
    from .. import clearing
    from ..environments import shelf
    from ..reports.terminal import table

    if arguments.action == "prune":
        clearing.prune(arguments.days, print)
    elif arguments.action == "clear":
        clearing.clear(print)
    rows = [["environment", "transformers", "size", "last used"]]
    for folder in shelf.folders():
        environment = shelf.read(folder)
        used = time.strftime("%Y-%m-%d", time.localtime(shelf.last_used(folder)))
        facts = (environment.packages["transformers"], used) if environment else ("half built", "")
        rows.append([folder.name, facts[0], f"{shelf.size([folder]) / 1e9:.1f} GB", facts[1]])
    if len(rows) > 1:
        print(table(rows))
    print(f"{shelf.total_size() / 1e9:.1f} GB of at most {shelf.cap() / 1e9:g} in {cache.root()}")
    return 0
