"""Cut a failing call's arguments down."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from vllm_compat.checks.shrinking import shrink
from vllm_compat_worker.protocol import Json
from .faults import ReplyFault

MAX_TRIES = 30


def smallest_arguments(
    arguments: Json, fault: ReplyFault, fault_with: Callable[[Json], ReplyFault | None]
) -> tuple[Json, ReplyFault]:
    """Return the smallest arguments found that give a fault with the same code, and that fault."""

    def same_fault(candidate: Json) -> ReplyFault | None:
        found = fault_with(candidate)
        return found if found and found.code == fault.code else None

    # A call without arguments is a case of its own.
    return shrink(
        arguments, fault, lambda larger: filter(None, _smaller(larger)), same_fault, MAX_TRIES
    )


def kind_of(value: Any) -> str:
    """Return a key that is equal for smallest arguments that probably fail for one reason."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return f"{type(value).__name__}({', '.join(sorted(set(map(kind_of, items))))})"
    if isinstance(value, str):
        return repr("".join(sorted({c for c in value if not c.isalnum()})))
    return type(value).__name__


def _smaller(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from ({k: v for k, v in value.items() if k != key} for key in value)
        for key, item in value.items():
            inner = (
                item.values() if isinstance(item, dict) else item if isinstance(item, list) else ()
            )
            yield from ({**value, key: other} for other in itertools.chain(inner, _smaller(item)))
    elif isinstance(value, list):
        yield from (value[:n] + value[n + 1 :] for n in range(len(value)))
    elif isinstance(value, str) and len(value) > 1:
        half = len(value) // 2
        parts = (value[:half], value[half:], value[1:], value[:-1])
        yield from filter(None, dict.fromkeys(part.strip() for part in parts))
