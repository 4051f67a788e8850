"""Find what the user's hub caches and ours hold of a model. Nothing here asks the hub."""

from pathlib import Path

from vllm_compat.core import cache
from vllm_compat_worker.private_caches import HUB_SECTION, repository_folder, users_hub_caches

CONFIGS = ("config.json", "adapter_config.json")


def roots() -> list[Path]:
    return [*reversed(users_hub_caches()), cache.root() / HUB_SECTION]


def folders(repository: str) -> list[Path]:
    return [root / repository_folder(repository) for root in roots()]


def file_names(repository: str, commit: str) -> list[str]:
    tops = [folder / "snapshots" / commit for folder in folders(repository)]
    paths = ((top, path) for top in tops for path in top.rglob("*") if path.is_file())
    return sorted({path.relative_to(top).as_posix() for top, path in paths})


def config_file(repository: str) -> Path | None:
    """Return the config of a model or an adapter that was fetched last, if there is one."""
    for name in CONFIGS:
        found = [path for top in folders(repository) for path in top.glob(f"snapshots/*/{name}")]
        if found := list(filter(Path.exists, found)):
            return max(found, key=lambda path: path.lstat().st_mtime)
    return None
