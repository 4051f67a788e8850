"""Results that are kept from one release to the next, with what they rest on.

Most of a client does not care about the release, or only through a few flags. A result is reused
if it read nothing of the release directly, and every plain value that it was given (a flag, a
field, what a helper returns) comes out the same again.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from .definitions import Class, Function, Instance, Module
from .values import Absent, Choice, Const, External, Items, Unknown, Value, atoms, is_dated

# Ask again with the first, and expect the second.
Premises = dict[Hashable, tuple[Callable[[Any], Any], Any]]


@dataclass
class Kept:
    result: Any
    premises: Premises
    touched: bool  # It depends on the release in some way.
    pinned: bool  # It read the release directly, so holds for no other.


def is_plain(value: Value | None) -> bool:
    """Whether equality tells that it means the same on another release."""
    if isinstance(value, Choice):
        return all(is_plain(atom) for atom, _ in value.options)
    if isinstance(value, Items):
        return all(map(is_plain, value.items))
    if isinstance(value, Instance):
        return is_plain(value.cls) and all(map(is_plain, value.type_arguments))
    if isinstance(value, (Class, Function)):
        return not value.dated and value.closure is None
    return value is None or isinstance(value, (Const, Unknown, External, Absent, Module))


def is_decided_by_release(value: Value | None) -> bool:
    """Unlike the user's data, which may merely have passed by something of the release's."""
    if value is None or is_dated(value):
        return True
    return all(isinstance(atom, (Const, Absent)) for atom in atoms(value))
