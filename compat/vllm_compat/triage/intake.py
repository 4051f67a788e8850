"""Get a report's text from a file, standard input or an issue's address."""

import contextlib
import json
import os
import sys
from pathlib import Path

import charset_normalizer

from vllm_compat.core.errors import UsageError
from vllm_compat.core.files import missing_path
from . import github

MAX_BYTES = 5 * 2**20
TOO_LARGE = "The report is over 5 MB; keep the versions, the command and the traceback."


def fetch(source: str) -> str:
    is_address = source.lower().startswith(("http://", "https://"))
    data = github.issue_text(source, MAX_BYTES).encode() if is_address else _read(source)
    if len(data) > MAX_BYTES:
        raise UsageError(TOO_LARGE)
    text = decode(data)
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(issue := json.loads(text), dict) and isinstance(issue.get("body"), str):
            return github.as_text(issue)
    return text


def _read(source: str) -> bytes:
    if source == "-":
        return sys.stdin.buffer.read(MAX_BYTES + 1)
    path = Path(os.path.expanduser(source))
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise missing_path("report", path) from None
    except OSError as error:
        raise UsageError(f"Cannot read the report {source!r}: {error.strerror}.") from None


def decode(data: bytes) -> str:
    text = charset_normalizer.from_bytes(data).best()
    if text is None:
        raise UsageError("The report is not text in any one encoding; save it as UTF-8.")
    return str(text)
