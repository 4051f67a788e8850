"""Fetch from an index, with retries, keeping passwords out of URLs and messages."""

import threading
from collections.abc import Callable
from typing import TypeVar

import requests
import tenacity
from requests.auth import HTTPBasicAuth

from vllm_compat.core.errors import HarnessError, Stop
from . import access, settings

T = TypeVar("T")
RETRY_DELAYS = (0.5, 1, 2, 4)
TIMEOUT = (10, 120)
_local = threading.local()


class IndexFailure(HarnessError):
    """`code` is the HTTP status, if the index answered."""

    def __init__(self, message: str, rule: str | None = None, code: int | None = None) -> None:
        super().__init__(message, rule)
        self.code = code


def with_retries(fetch: Callable[[], T]) -> T:
    """Call `fetch` again after any error but a clear refusal, with growing waits.

    urllib3's own retries would miss a body that is cut off, and the hub's client does not use them.
    """

    def may_pass(error: BaseException) -> bool:
        status = status_of(error)
        if status is None:
            return isinstance(error, Exception) and not isinstance(error, Stop)
        return status >= 500 or status == 429

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(may_pass),
        stop=tenacity.stop_after_attempt(len(RETRY_DELAYS) + 1),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, (*RETRY_DELAYS, 0))),
        reraise=True,
    )
    return retrying(fetch)


def status_of(error: BaseException) -> int | None:
    answers = [getattr(e, "response", None) for e in (error, error.__cause__)]
    return next((answer.status_code for answer in answers if answer is not None), None)


def cause_of(error: BaseException) -> str:
    status = status_of(error)
    return f"HTTP {status}" if status else type(error).__name__


def session() -> requests.Session:
    """Return this thread's own HTTP session."""
    current: requests.Session = vars(_local).get("session") or requests.Session()
    _local.session = current
    return current


def fetch(url: str, read: Callable[[requests.Response], T], **headers: str) -> T | None:
    """Return `read(response)`, or None where the index has no such page."""
    url = access.without_password(url)
    index = access.owner_of(url, settings.configured().indexes)
    login = HTTPBasicAuth(*index.login) if index and index.login else None

    def attempt() -> T | None:
        reply = session().get(url, headers=headers, auth=login, timeout=TIMEOUT, stream=True)
        with reply:
            if reply.status_code == 404:
                return None
            reply.raise_for_status()
            return read(reply)

    try:
        return with_retries(attempt)
    except requests.RequestException as error:
        message, code = f"The package index failed on {url} ({cause_of(error)})", status_of(error)
        if code in access.NOT_ALLOWED and index and index.variable:
            message += f"; check {index.variable}_USERNAME and {index.variable}_PASSWORD"
        raise IndexFailure(f"{message}.", code=code) from None
