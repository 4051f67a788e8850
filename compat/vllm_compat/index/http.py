"""Fetch from an index, with retries, keeping passwords out of URLs and messages."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import unquote, urlsplit

import requests

from ..errors import HarnessError
from . import settings

T = TypeVar("T")
RETRY_DELAYS = (0.5, 1, 2, 4)
TIMEOUT = (10, 120)
_local = threading.local()


def without_password(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def fetch(url: str, read: Callable[[requests.Response], T], **headers: str) -> T | None:
    """Return `read(response)`, or None where the index has no such page."""
    if not hasattr(_local, "session"):
        _local.session = requests.Session()
    url, delays = without_password(url), list(RETRY_DELAYS)
    while True:
        try:
            options = {"headers": headers, "auth": _login(url), "timeout": TIMEOUT, "stream": True}
            with _local.session.get(url, **options) as response:
                if response.status_code == 404:
                    return None
                response.raise_for_status()
                return read(response)
        except requests.RequestException as error:
            status = error.response.status_code if error.response is not None else None
            is_final = status is not None and status < 500 and status != 429
            if is_final or not delays:
                cause = f"HTTP {status}" if status else type(error).__name__
                raise HarnessError(f"The package index failed on {url} ({cause}).") from None
            time.sleep(delays.pop(0))


def _login(url: str) -> tuple[str, str] | None:
    for index in map(urlsplit, settings.configured().urls):
        if index.username and index.netloc.rpartition("@")[2] == urlsplit(url).netloc:
            return unquote(index.username), unquote(index.password or "")
    return None
