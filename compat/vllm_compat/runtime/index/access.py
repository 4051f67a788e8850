"""How uv approaches each index: with which login, and past which errors it searches on."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes, urlsplit

from .. import uv_settings
from ..uv_files import Table

NOT_ALLOWED = frozenset({401, 403})


@dataclass(frozen=True)
class Index:
    url: str  # Without its login.
    # Statuses that, like 404, send the search on to the next index.
    ignored: frozenset[int]
    # How the names of its login's variables begin, if it has a name.
    variable: str | None
    is_anonymous: bool
    # Bytes, since requests would send text as Latin-1 where uv sends UTF-8.
    login: tuple[bytes, bytes] | None = field(repr=False)


def without_password(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def describe(urls: Iterable[str]) -> tuple[Index, ...]:
    """Add to the URLs that uv lists what the user's settings say of each."""
    settings = uv_settings.from_files()
    declared = [*_named_in_variables(), *settings.get("index", [])]
    strategy = (
        os.environ.get("UV_INDEX_STRATEGY")
        or settings.get("pip", {}).get("index-strategy")
        or settings.get("index-strategy", "first-index")
    )
    indexes = []
    for url in urls:
        entry = next((entry for entry in declared if _same(entry["url"], url)), {})
        name = entry.get("name")
        variable = f"UV_INDEX_{re.sub(r'[^A-Z0-9]', '_', name.upper())}" if name else None
        ignored = NOT_ALLOWED if strategy.startswith("unsafe") else _ignored(url, entry)
        is_anonymous = entry.get("authenticate") == "never"
        login = None if is_anonymous else _login(url, variable)
        indexes.append(Index(without_password(url), ignored, variable, is_anonymous, login))
    return tuple(indexes)


def owner_of(url: str, indexes: Iterable[Index]) -> Index | None:
    """Return the index whose login is for this URL: the one on its server with the nearest path."""
    wanted = urlsplit(url)
    parts = wanted.path.split("/")

    def nearness(index: Index) -> tuple[int, int]:
        index_parts = urlsplit(index.url).path.rstrip("/").split("/")
        shared = sum(index_parts[:n] == parts[:n] for n in range(1, len(index_parts) + 1))
        return shared, -len(index_parts)

    on_server = [index for index in indexes if urlsplit(index.url)[:2] == wanted[:2]]
    on_server.sort(key=nearness, reverse=True)
    # One that has no login borrows a neighbour's, unless it is set never to log in.
    deciding = [index for index in on_server if index.login or index.is_anonymous]
    return next(iter(deciding or on_server), None)


def _named_in_variables() -> list[Table]:
    words = " ".join(os.environ.get(name, "") for name in ("UV_DEFAULT_INDEX", "UV_INDEX")).split()
    named = (re.fullmatch(r"(?P<name>[\w.-]+)=(?P<url>.+)", word) for word in words)
    return [found.groupdict() for found in named if found]


def _same(first: str, second: str) -> bool:
    return without_password(first).rstrip("/") == without_password(second).rstrip("/")


def _ignored(url: str, entry: Table) -> frozenset[int]:
    # PyTorch's own index answers 403 for a project that it lacks.
    is_pytorchs = (urlsplit(url).hostname or "").split(".")[-2:-1] == ["pytorch"]
    return frozenset(entry.get("ignore-error-codes", [403] if is_pytorchs else []))


def _login(url: str, variable: str | None) -> tuple[bytes, bytes] | None:
    if variable:
        user, password = (os.environ.get(f"{variable}_{part}") for part in ("USERNAME", "PASSWORD"))
        if user or password:
            return os.fsencode(user or ""), os.fsencode(password or "")
    parts = urlsplit(url)
    if parts.username or parts.password:
        return unquote_to_bytes(parts.username or ""), unquote_to_bytes(parts.password or "")
    return None
