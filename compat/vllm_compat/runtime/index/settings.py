"""Which indexes the user has configured."""

import configparser
import functools
import itertools
import os
import re
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs

from vllm_compat.core import cache
from vllm_compat.core.errors import UsageError
from vllm_compat.core.files import digest, read_text
from .. import uv
from .access import Index, describe


@dataclass(frozen=True)
class Indexes:
    indexes: tuple[Index, ...]  # In uv's order of priority, the default index last.
    # uv does not read pip's settings, so it has to be told.
    from_pip: str | None = field(repr=False)

    @property
    def urls(self) -> tuple[str, ...]:
        """The indexes' addresses, without their logins."""
        return tuple(index.url for index in self.indexes)

    @property
    def uv_environment(self) -> dict[str, str]:
        return {"UV_DEFAULT_INDEX": self.from_pip} if self.from_pip else {}


@functools.cache
def configured() -> Indexes:
    """Return the indexes of uv's settings, as uv reads them, or else pip's `index-url`."""
    with tempfile.TemporaryDirectory() as scratch:
        listing = Path(scratch, "indexes.txt")
        arguments = ["--emit-index-url", "--no-header", "--python", sys.executable, "-o"]
        result = uv.run("pip", "compile", "-", *arguments, listing)
        if result.returncode:
            raise UsageError(f"uv cannot read its settings: {uv.complaint(result)}")
        listed = listing.read_text(encoding="utf-8")
    extras, stock = re.findall(r"(?m)^--extra-index-url (.+)", listed), _stock_index()
    default = next(iter(re.findall(r"(?m)^--index-url (.+)", listed)), stock)
    from_pip = _pip_index() if default.rstrip("/") == stock.rstrip("/") else None
    return Indexes(describe([*extras, from_pip or default]), from_pip)


def _stock_index() -> str:
    """Return the default index's address. It is cached, since its library is slow to import."""
    key = f"stock-{digest('pypi_simple')}"  # Only names of this form are cleared.
    url: str | None = cache.load("index", key)
    if url is None:
        from pypi_simple import PYPI_SIMPLE_ENDPOINT

        cache.store("index", key, url := PYPI_SIMPLE_ENDPOINT)
    return url


def _pip_index() -> str | None:
    if url := os.environ.get("PIP_INDEX_URL"):
        return url
    user = platformdirs.user_config_dir("pip", appauthor=False, roaming=True)
    if os.name == "nt":
        site = platformdirs.site_config_dir("pip", appauthor=False)
        name, folders = "pip.ini", [site, "~/pip", user, sys.prefix]
    else:
        name, folders = "pip.conf", ["/etc/xdg/pip", "/etc", "~/.pip", user, sys.prefix]
    files = [os.path.expanduser(f"{folder}/{name}") for folder in folders]
    files.append(os.environ.get("PIP_CONFIG_FILE", ""))
    settings = configparser.RawConfigParser(strict=False)
    try:
        for file in (file for file in files if os.path.isfile(file) and os.access(file, os.R_OK)):
            settings.read_string(read_text(Path(file), "settings file of pip"), file)
    except configparser.Error as error:
        raise UsageError(f"Cannot read pip's settings ({' '.join(str(error).split())}).") from None
    places = itertools.product(("install", "global"), ("index-url", "index_url"))
    return next((settings.get(*place) for place in places if settings.has_option(*place)), None)
