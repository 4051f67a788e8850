"""Show or free the space that environments and downloads take."""

import argparse
import time

from vllm_compat.core import cache
from vllm_compat_worker.private_caches import HUB_SECTION


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", choices=("list", "prune", "clear"))
    add("--days", type=int, default=14, help="prune what was not used for this long (default: 14)")


def execute(arguments: argparse.Namespace) -> int:
    from vllm_compat.report.terminal import table
    from vllm_compat.runtime import cache_cleanup
    from vllm_compat.runtime.environments import storage

    if arguments.action == "prune":
        cache_cleanup.prune(arguments.days, print)
    elif arguments.action == "clear":
        cache_cleanup.clear(print)
    rows = [["environment", "transformers", "size", "last used"]]
    for folder in storage.folders():
        environment = storage.read(folder)
        used = time.strftime("%Y-%m-%d", time.localtime(storage.last_used(folder)))
        facts = (environment.packages["transformers"], used) if environment else ("half built", "")
        rows.append([folder.name, facts[0], f"{storage.size([folder]) / 1e9:.1f} GB", facts[1]])
    if len(rows) > 1:
        print(table(rows))
    print(
        f"{storage.total_size() / 1e9:.1f} GB of at most {storage.cap() / 1e9:g} in {cache.root()}"
    )
    if downloaded := storage.size([cache.root() / HUB_SECTION]):
        print(f"{downloaded / 1e9:.1f} GB from the hub, which only `clear` removes")
    return 0
