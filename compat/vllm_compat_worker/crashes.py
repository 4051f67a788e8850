"""Turn an exception into plain data."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import traceback
from typing import Any

MAX_MESSAGE = 4000
MAX_FRAMES = 120


def describe(error: BaseException) -> dict[str, Any]:
    """Describe the root cause of `error`, with the frames of every wrapper around it."""
    chain = _chain(error)
    root = chain[-1]
    frames: list[dict[str, Any]] = [
        {
            "module": frame.f_globals.get("__name__") or "",
            "file": frame.f_code.co_filename,
            "line": line,
            "function": frame.f_code.co_name,
            "code": linecache.getline(frame.f_code.co_filename, line or 0).strip(),
        }
        for link in chain
        for frame, line in traceback.walk_tb(link.__traceback__)
    ]
    for entry in [entry for entry in frames if entry["module"].startswith("vllm.")][-2:]:
        entry["conditions"] = _conditions_around(entry["file"], entry["line"])
    return {
        "type": _type_name(root),
        "message": str(root)[:MAX_MESSAGE],
        "deliberate": _raised_on_purpose(root),
        "line": getattr(root, "lineno", None),
        "missing_module": root.name if isinstance(root, ModuleNotFoundError) else None,
        "wrapped": len(chain) > 1,
        "frames": frames[-MAX_FRAMES:],
    }


def root_cause(error: BaseException) -> BaseException:
    return _chain(error)[-1]


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := _cause_of(chain[-1])) is not None and not any(cause is e for e in chain):
        chain.append(cause)
    return chain


@functools.lru_cache(maxsize=256)
def _conditions_around(file: str, line: int | None) -> list[str]:
    """The tests of the `if` statements that led to this line."""
    tree = ast.parse("".join(linecache.getlines(file)))
    return [
        ast.unparse(node.test)
        for node in ast.walk(tree)
        if isinstance(node, ast.If) and node.lineno <= (line or 0) <= (node.end_lineno or 0)
    ]


def _cause_of(error: BaseException) -> BaseException | None:
    if error.__cause__ is not None:
        return error.__cause__
    if type(error).__module__.startswith("pydantic_core") and hasattr(error, "errors"):
        # pydantic keeps what a validator raised outside the exception chain.
        for detail in error.errors():
            if isinstance(raised := detail.get("ctx", {}).get("error"), BaseException):
                return raised
    # With a message of its own, an exception raised in a handler is the better explanation.
    return None if str(error) else error.__context__


def _type_name(error: BaseException) -> str:
    kind = type(error)
    if kind.__module__ == "builtins":
        return kind.__qualname__
    return f"{kind.__module__}.{kind.__qualname__}"


def _raised_on_purpose(error: BaseException) -> bool:
    """Whether a `raise` or `assert` with a message made it, rather than a failing operation."""
    last = error.__traceback__
    if last is None or not str(error).strip():
        return False
    while last.tb_next is not None:
        last = last.tb_next
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
