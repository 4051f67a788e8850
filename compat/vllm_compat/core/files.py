"""Read users' files and write our own."""

import contextlib
import functools
import hashlib
import io
import json
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .errors import UsageError, suggesting

MAX_TEXT_BYTES = 20 * 2**20
MAX_NESTING = 50
MAX_HASHED_BYTES = 64 * 2**20


def missing_path(what: str, path: Path) -> UsageError:
    parent = path.parent
    siblings = [entry.name for entry in parent.iterdir()] if os.path.isdir(parent) else []
    return suggesting(f"The {what} {str(path)!r} does not exist", path.name, siblings)


def decode(data: bytes, errors: str = "strict") -> str:
    """Return the text of UTF-8, UTF-16 or UTF-32, without a byte order mark and with Unix line ends."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()


def read_text(path: Path, what: str, limit: int = MAX_TEXT_BYTES) -> str:
    """Return a user's file as text, or raise a `UsageError` that says why it cannot be read."""
    try:
        size = path.stat().st_size
        with open(path, "rb") as file:  # A pipe's size is 0.
            data = b"" if size > limit else file.read(size or limit + 1)
        if max(size, len(data)) > limit:
            raise UsageError(f"The {what} {str(path)!r} is over {limit >> 20} MiB.")
        return decode(data)
    except FileNotFoundError:
        raise missing_path(what, path) from None
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {str(path)!r}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}:{line}: the {what} is not UTF-8; save it as UTF-8.") from None


def is_plain_utf8(path: Path) -> bool:
    """Return whether the file's first bytes are UTF-8 without a byte order mark."""
    with open(path, "rb") as file:
        return json.detect_encoding(file.read(4)) == "utf-8"


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = error.lineno + first_line - 1
        raise UsageError(f"{path}:{line}:{error.colno}: not valid JSON ({error.msg}).") from None
    except (RecursionError, ValueError):
        raise UsageError(
            f"{path}: the JSON is nested too deeply or a number is too long."
        ) from None


def read_json_object(path: Path, what: str) -> dict[str, Any]:
    value = parse_json(read_text(path, what), path)
    if not isinstance(value, dict):
        raise UsageError(f"The {what} {str(path)!r} must hold a JSON object.")
    if is_too_deep(value):
        raise UsageError(f"The {what} {str(path)!r} is nested more than {MAX_NESTING} levels deep.")
    return value


def is_too_deep(value: Any) -> bool:
    """Return whether the value nests too deeply for a reproduction to hold it as a literal."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        holders = (
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)
        )
        level = [inner for holder in holders for inner in holder]
    return bool(level)


def write_atomically(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}")
    data = content if isinstance(content, bytes) else content.encode(errors="backslashreplace")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    except OSError as error:
        error.filename = str(path)  # A full disk names none.
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def building(folder: Path) -> Iterator[Path | None]:
    """Yield an empty folder that becomes `folder` once it is filled, or None if that exists."""
    if folder.is_dir():
        yield None
        return
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as scratch:
        partial = Path(scratch, folder.name)
        partial.mkdir()
        yield partial
        try:
            partial.rename(folder)
        except OSError:
            if not folder.is_dir():  # Otherwise another run made the same meanwhile.
                raise


def content_stamp(path: Path) -> object:
    """Return a value that changes with the file's content, and not with its folder.

    A large file is not read: its size and time of change stand for it.
    """
    try:
        status = path.stat()
    except OSError:
        return None
    stamp = status.st_size, status.st_ctime_ns
    is_hashed = path.is_file() and status.st_size <= MAX_HASHED_BYTES
    return _content_digest(path, stamp) if is_hashed else stamp


@functools.lru_cache(maxsize=4096)
def _content_digest(path: Path, stamp: tuple[int, int]) -> object:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return stamp


def digest(*values: Any) -> str:
    """Return a short hash of plain data, which is the same in every run."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]
