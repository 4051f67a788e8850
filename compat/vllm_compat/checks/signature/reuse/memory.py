"""Results that are kept from one release to the next, with what they rest on.

Most of a client does not care about the release, or only through a few questions: a flag, what an
attribute is, whether a call fits. A result is reused if it read nothing of the release directly,
and each of its questions gets the same answer again.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from ..domain.definitions import Bound, Class, Function, Imported, Instance, Module, TypeVariable
from ..domain.faults import Failed
from ..domain.outlines import Outline
from ..domain.values import (
    Absent,
    Choice,
    Const,
    External,
    Items,
    Slots,
    Table,
    Unknown,
    Value,
    Wrapped,
    atoms,
    is_dated,
)

# By whose state was read, and which part: how to ask again, and the answer to expect.
Premises = dict[tuple[Hashable, ...], tuple[Callable[[Any], Any], Any]]
D = TypeVar("D", Class, Function)
F = TypeVar("F", bound=Callable[..., Any])
MAX_NESTING = 4


def memoized(method: F) -> F:
    """Keep a method's results with its object. `functools.cache` alone would keep the object alive."""
    return cast(F, functools.cached_property(lambda self: functools.cache(method.__get__(self))))


@dataclass
class Kept:
    result: Any
    premises: Premises
    touched: bool  # It depends on the release in some way.
    pinned: bool  # It read the release directly, so holds for no other.


class Stale(Exception):
    """A part of an earlier release was read, which this one has not defined."""


class _NoBody(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise Stale


class Identities:
    """One object for each of vLLM's classes and functions, for as long as its header is the same.

    So answers can be compared across releases. Its body is always the current release's.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}
        self._current: list[Class | Function] = []

    def of(self, new: D, place: Hashable) -> D:
        known: D = self._known.setdefault((new.module, new.node, place), new)
        vars(known).update(vars(new))
        self._current.append(known)
        return known

    def forget_bodies(self) -> None:
        while self._current:
            definition = self._current.pop()
            if isinstance(definition, Class):
                definition.body = cast(Outline, _NoBody())
            else:
                definition.lines = []


def comparable(value: Value | None, nesting: int = MAX_NESTING) -> Any:
    """Return a form that is equal on another release only if it means the same, or raise LookupError."""
    if value is None or isinstance(value, (Unknown, External, Absent, Module, Imported)):
        return value
    if isinstance(value, Const):
        return value, value.instead_of
    if isinstance(value, Choice):
        return frozenset((comparable(atom, nesting), when) for atom, when in value.options)
    if isinstance(value, Items):
        return tuple(comparable(item, nesting) for item in value.items), value.closed, value.dated
    if isinstance(value, Table):
        return _state(value.slots, nesting), value.dated, frozenset(value.written_at.items())
    if isinstance(value, Instance):
        arguments = tuple(comparable(argument, nesting) for argument in value.type_arguments)
        state = value.slots and _state(value.slots, nesting)
        return comparable(value.cls), value.exact, arguments, state
    if isinstance(value, (Class, Function)) and value.closure is None:
        return value
    if isinstance(value, Bound):
        return Bound, comparable(value.function), comparable(value.receiver, nesting)
    if isinstance(value, Wrapped):
        return Wrapped, comparable(value.inner, nesting)
    if isinstance(value, TypeVariable):
        return TypeVariable, value.name, comparable(value.default, nesting)
    if isinstance(value, Failed) and not any(fault.neighbours for fault in value.faults):
        faults = tuple((fault, repr(fault.probe)) for fault in value.faults)
        return Failed, faults, comparable(value.value, nesting)
    raise LookupError


def _state(slots: Slots, nesting: int) -> frozenset[Any]:
    if not nesting:
        raise LookupError
    return frozenset((key, comparable(held, nesting - 1)) for key, held in slots.data.items())


def is_users_data(value: Value | None) -> bool:
    """Return whether the value is the user's data, even if it has passed through the release's code."""
    if value is None or is_dated(value):
        return False
    return not all(isinstance(atom, (Const, Absent)) for atom in atoms(value)) and _is_plain(value)


def _is_plain(value: Value, in_table: bool = False) -> bool:
    if isinstance(value, Choice):
        return all(_is_plain(atom, in_table) for atom in atoms(value))
    if isinstance(value, Items):
        return all(map(_is_plain, value.items))
    if isinstance(value, Table):
        return not in_table and all(_is_plain(held, True) for held in value.slots.data.values())
    if isinstance(value, Instance):
        return all(map(_is_plain, (value.cls, *value.type_arguments)))
    if isinstance(value, (Class, Function)):
        return not value.dated and value.closure is None
    return isinstance(value, (Const, Unknown, External, Absent, Module, Imported))
