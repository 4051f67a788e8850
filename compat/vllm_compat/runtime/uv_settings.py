"""The user's uv settings that say how to reach an index or a Python.

The others are left out. They would change what an environment holds, and not the name that it is
kept under. The lists say what may pass, so that a setting that uv adds later is left out too.
"""

import os
import re
from pathlib import Path
from typing import Any

from . import uv_files
from .uv_files import Table

KEYS = re.compile(
    r"pip|(proxy-)?index|(extra-)?index-url|index-strategy|keyring-provider"
    r"|native-tls|system-certs|allow-insecure-host|(https?|no)-proxy|offline"
    r"|python-(downloads.*|preference|install-mirror)|concurrent-.*|link-mode|no-cache"
    r"|preview(-features)?"  # Some ways of logging in are previews.
)
INDEX_KEYS = re.compile(
    r"name|url|default|explicit|format|authenticate|ignore-error-codes|cache-control"
    r"|proxy-for|artifact-base-url"
)
VARIABLES = re.compile(
    r"UV_((PROXY_|DEFAULT_|EXTRA_)?INDEX.*|KEYRING_PROVIDER|CREDENTIALS_DIR|AUTH_TOKEN|API_KEY"
    r"|NATIVE_TLS|SYSTEM_CERTS|INSECURE_HOST|OFFLINE|HTTP_.*|.*_TIMEOUT|.*_(ENDPOINT|MIRROR)_URL"
    r"|PYTHON_(DOWNLOADS.*|PREFERENCE|INSTALL_.*|CACHE_DIR|SEARCH_PATH)|(NO_)?MANAGED_PYTHON"
    r"|CONCURRENT_.*|LINK_MODE|NO_CACHE|CACHE_DIR|PREVIEW.*)"
)


def variables() -> dict[str, str]:
    """Return this process's variables, without uv's that could change what is installed."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("UV_") or VARIABLES.fullmatch(name)
    }


def from_files() -> Table:
    """Merge the allowed settings of the user's files into the content of one `uv.toml`."""
    merged: Table = {}
    for folder, table in uv_files.read_all():
        _add(merged, _passing(table, KEYS, folder))
    return merged


def _passing(value: Any, keys: re.Pattern[str], folder: Path) -> Any:
    """Return the allowed part of a setting. One of the wrong type is kept, for uv to complain of."""
    if isinstance(value, list):
        return [_passing(item, keys, folder) for item in value]
    if not isinstance(value, dict):
        return value
    table = {key: inner for key, inner in value.items() if keys.fullmatch(key)}
    for key, inner in table.items():
        if key == "pip":
            table[key] = _passing(inner, KEYS, folder)
        elif key in ("index", "proxy-index"):
            table[key] = _passing(inner, INDEX_KEYS, folder)
        elif key in ("url", "index-url", "extra-index-url"):
            table[key] = _anchored(inner, folder)
    return table


def _anchored(url: Any, folder: Path) -> Any:
    """Resolve an index on disk against the folder of the file that names it."""
    if isinstance(url, list):
        return [_anchored(item, folder) for item in url]
    if isinstance(url, str) and not re.match(r"[\w+]+:|\$\{", url):
        return os.path.join(folder, url)
    return url


def _add(merged: Table, weaker: Table) -> None:
    """Combine as uv does: lists are joined, and otherwise the stronger value stands."""
    for key, value in weaker.items():
        known = merged.get(key)
        if isinstance(known, dict) and isinstance(value, dict):
            _add(known, value)
        elif isinstance(known, list) and isinstance(value, list):
            known.extend([item for item in value if not _is_shadowed(item, known)])
        else:
            merged.setdefault(key, value)


def _is_shadowed(index: Any, stronger: list[Any]) -> bool:
    """Return whether a stronger file has given this index's name, or a default, already.

    uv ignores such an index in another file, and would refuse it in our merged one.
    """
    return isinstance(index, dict) and any(
        index.get(key) and index[key] == other.get(key)
        for other in stronger
        if isinstance(other, dict)
        for key in ("name", "default")
    )
