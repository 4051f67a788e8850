"""Get a report's text from a file, standard input or an issue's address."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from ..errors import UsageError
from ..files import missing_path
from . import github

MAX_BYTES = 5 * 2**20
TOO_LARGE = "The report is over 5 MB; keep the versions, the command and the traceback."


def fetch(source: str) -> str:
    is_address = source.lower().startswith(("http://", "https://"))
    data = github.issue_text(source, MAX_BYTES).encode() if is_address else _read(source)
    if len(data) > MAX_BYTES:
        raise UsageError(TOO_LARGE)
    return decode(data)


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
    """Unicode, or what Chinese editions of Windows save. Logs have stray bytes in either."""
    readings = [data.decode(name, "replace") for name in (json.detect_encoding(data), "gb18030")]
    damaged = readings[0].count("\ufffd")
    beyond_ascii = len(readings[0]) - len(readings[0].encode("ascii", "ignore"))
    is_chinese = damaged > readings[1].count("\ufffd") and damaged * 4 > beyond_ascii
    return readings[is_chinese]
