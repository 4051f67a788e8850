"""Results that are kept from one release to the next, with what they rest on.

Most of a client does not care about the release, or only through a few flags. A result is reused
if it read nothing of the release directly, and every plain value that it was given (a flag, a
field, what a helper returns) comes out the same again.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from .definitions import Class, Function, Imported, Instance, Module
from .values import Absent, Choice, Const, External, Items, Table, Unknown, Value, atoms, is_dated

# By whose state was read, and which part: how to ask again, and the answer to expect.
Premises = dict[tuple[Hashable, str | None], tuple[Callable[[Any], Any], Any]]


@dataclass
class Kept:
    result: Any
    premises: Premises
    touched: bool  # It depends on the release in some way.
    pinned: bool  # It read the release directly, so holds for no other.


def comparable(value: Value | None) -> Any:
    """A form that is equal on another release only if it means the same there, or LookupError."""
    if isinstance(value, Choice):
        return frozenset((comparable(atom), conditions) for atom, conditions in value.options)
    if isinstance(value, Items):
        return tuple(map(comparable, value.items)), value.closed, value.dated
    if isinstance(value, Table):
        entries = value.slots.data.items()
        if not any(isinstance(atom, Table) for _, entry in entries for atom in atoms(entry)):
            return frozenset((key, comparable(entry)) for key, entry in entries), value.dated
    if isinstance(value, Instance):
        return comparable(value.cls), value.exact, tuple(map(comparable, value.type_arguments))
    if isinstance(value, (Class, Function)) and not value.dated and value.closure is None:
        return value
    if value is None or isinstance(value, (Const, Unknown, External, Absent, Module, Imported)):
        return value
    raise LookupError


def is_decided_by_release(value: Value | None) -> bool:
    """Unlike the user's data, which may merely have passed by something of the release's."""
    if value is None or is_dated(value):
        return True
    return all(isinstance(atom, (Const, Absent)) for atom in atoms(value))
