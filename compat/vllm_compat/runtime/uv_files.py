"""Find and read the user's uv configuration files, by the rules that uv follows."""

import fnmatch
import os
from pathlib import Path
from typing import Any

import tomli

from vllm_compat.core.errors import UsageError
from vllm_compat.core.files import decode

Table = dict[str, Any]
TRUE = ("1", "true", "t", "yes", "y", "on")


def read_all() -> list[tuple[Path, Table]]:
    """Return each file's folder and settings: the project's, then the user's, then the system's."""
    if named := os.environ.get("UV_CONFIG_FILE"):
        return [_read(Path(named).absolute())]
    if _is_set("UV_NO_CONFIG"):
        return []
    files = [path for path in [_user_file()] if os.access(path, os.R_OK)]
    if not _is_set("UV_NO_SYSTEM_CONFIG"):
        files += [path for path in _system_files() if os.path.isfile(path)][:1]
    return [*_of_project(), *map(_read, files)]


def _is_set(name: str) -> bool:
    return os.environ.get(name, "").lower() in TRUE


def _user_file() -> Path:
    base = os.environ.get("APPDATA" if os.name == "nt" else "XDG_CONFIG_HOME", "")
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.config"), "uv", "uv.toml")


def _system_files() -> list[Path]:
    if os.name == "nt":
        bases = [os.environ.get("SYSTEMDRIVE", "C:") + "\\ProgramData"]
    else:
        bases = [*(os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"), "/etc"]
    return [Path(base, "uv", "uv.toml") for base in bases if base]


def _of_project() -> list[tuple[Path, Table]]:
    """Return the nearest settings at or above the workspace's root."""
    moves = (os.environ.get(name, "") for name in ("UV_WORKING_DIR", "UV_PROJECT"))
    root = _workspace_root(Path(os.path.abspath(Path(*moves))))
    for folder in (root, *root.parents):
        if os.path.isfile(folder / "uv.toml"):
            return [_read(folder / "uv.toml")]
        if (table := _within(_pyproject(folder), "tool", "uv")) is not None:
            return [(folder, table)]
    return []


def _workspace_root(start: Path) -> Path:
    """Return the root of the workspace or project that `start` lies in, or else `start` itself."""
    folders = [f for f in (start, *start.parents) if os.path.isfile(f / "pyproject.toml")]
    if not folders:
        return start
    pyproject = _pyproject(folders[0])
    settings = _within(pyproject, "tool", "uv") or {}
    if settings.get("managed") is False or not ("project" in pyproject or "workspace" in settings):
        return start
    if "workspace" in settings or len(folders) == 1:
        return folders[0]
    # Only the next project above can claim it.
    workspace = _within(_pyproject(folders[1]), "tool", "uv", "workspace") or {}
    member = folders[0].relative_to(folders[1])
    is_member = _lists(workspace, "members", member) and not _lists(workspace, "exclude", member)
    return folders[1] if is_member else folders[0]


def _lists(workspace: Table, key: str, member: Path) -> bool:
    patterns = workspace.get(key)
    return isinstance(patterns, list) and any(
        fnmatch.fnmatch(str(member), os.path.normpath(str(pattern))) for pattern in patterns
    )


def _within(table: Any, *keys: str) -> Table | None:
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table if isinstance(table, dict) else None


def _pyproject(folder: Path) -> Table:
    try:
        return _read(folder / "pyproject.toml")[1]
    except UsageError:  # uv passes over such a file too.
        return {}


def _read(path: Path) -> tuple[Path, Table]:
    try:
        return path.parent, tomli.loads(decode(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise UsageError(f"uv cannot read its settings in {str(path)!r}: {cause}.") from None
