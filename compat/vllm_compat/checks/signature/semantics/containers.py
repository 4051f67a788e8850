"""Dicts, lists and strings: enough of them to follow keywords and versions."""

import ast
import operator
import re
from typing import Any

from packaging.specifiers import SpecifierSet

from ..domain.definitions import Class
from ..domain.parameters import Arguments
from ..domain.values import (
    ABSENT,
    ALWAYS,
    DOUBTFUL,
    MAYBE,
    NEVER,
    NONE,
    OTHERS,
    SURELY,
    TRUE,
    UNKNOWN,
    Const,
    External,
    Items,
    Option,
    Table,
    Value,
    atoms,
    boolean,
    chances,
    choice,
    doubted,
    either,
    is_dated,
    lift,
    mapped,
    options,
    plain,
    present,
    vague_from,
)
from . import guards
from .run import Run

PURE_METHODS = {
    *("split", "rsplit", "partition", "rpartition", "strip", "lstrip", "rstrip", "lower", "upper"),
    *("startswith", "endswith", "removeprefix", "removesuffix", "isdigit", "join", "replace"),
    *("group", "groups", "contains"),
}
ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub}
MAX_TEXT = 1000


def if_present(entry: Value, value: Value) -> Value:
    """Return `value` under the conditions on which `entry` is there."""
    return mapped(entry, lambda atom: atom if atom is ABSENT else value)


def or_else(entry: Value, fallback: Value) -> Value:
    """Return `entry`, with `fallback` under the conditions on which it is missing."""
    return mapped(entry, lambda atom: fallback if atom is ABSENT else atom)


def items_of(run: Run, value: Value) -> Items:
    found = [_items_of(run, atom) for atom in atoms(value) if atom != NONE]
    if len(found) == 1:
        return found[0]
    if found and all(part.closed and part.items for part in found):
        # One of several lists: an item is there on the conditions that chose its list.
        conditions = [when for atom, when in options(value) if atom != NONE]
        items: dict[Value, list[Option]] = {}
        for part, when in zip(found, conditions, strict=True):
            for each in part.items:
                items.setdefault(each, []).append((each, when))
        maybe = [o if len(o) >= len(found) else [*o, (ABSENT, ALWAYS)] for o in items.values()]
        return Items(tuple(map(choice, maybe)), dated=is_dated(value))
    samples = dict.fromkeys(each for part in found for each in part.items)
    return Items(tuple(samples), closed=False, dated=is_dated(value))


def _items_of(run: Run, atom: Value) -> Items:
    if isinstance(atom, Table):
        return _view(run, atom, "keys")
    return atom if isinstance(atom, Items) else Items((), False, is_dated(atom))


def _view(run: Run, table: Table, kind: str) -> Items:
    items = []
    for key, entry in table.entries():
        entry, name = run.store.visible(entry), Const(key, table.dated)
        shown = {"keys": name, "values": present(entry), "items": Items((name, present(entry)))}
        items += [] if entry is ABSENT else [if_present(entry, shown[kind])]
    if (others := table.slots.data.get(OTHERS)) is not None:
        key = vague_from(others)
        items.append({"keys": key, "values": others, "items": Items((key, present(others)))}[kind])
    return Items(tuple(items), others is None, table.dated)


def put(run: Run, table: Table, key: Value, value: Value, place: tuple[str, int] | None) -> None:
    for atom, conditions in options(key):
        if not isinstance(atom, Const):
            others = either([table.slots.data.get(OTHERS, value), value])
            run.store.write(table.slots, OTHERS, DOUBTFUL if is_dated(atom) else others)
            continue
        old = table.slots.data.get(atom.value, ABSENT)
        is_only = len(options(key)) == 1
        entry = value if is_only else choice([(value, conditions), (old, ALWAYS)])
        run.store.write(table.slots, atom.value, entry)
        if place:
            table.written_at[atom.value] = place


def update(run: Run, table: Table, source: Value) -> None:
    """Follow `table.update(source)`."""
    sources = [(atom, conditions) for atom, conditions in options(source) if atom != NONE]
    tables = [atom for atom, _ in sources if isinstance(atom, Table)]
    if len(tables) < len(sources):
        run.store.write(table.slots, OTHERS, vague_from(source))
    for key in {key: None for other in tables for key, _ in other.entries()}:
        old = table.slots.data.get(key, ABSENT)
        candidates: list[Option] = []
        for atom, outer in sources:
            held = atom.slots.data.get(key, ABSENT) if isinstance(atom, Table) else ABSENT
            for entry, inner in options(run.store.visible(held)):
                candidates.append((old if entry is ABSENT else entry, inner | outer))
        run.store.write(table.slots, key, choice(candidates))
    for other in tables:
        table.written_at.update(other.written_at)
        if OTHERS in other.slots.data:
            run.store.write(table.slots, OTHERS, present(other.slots.data[OTHERS]))


def merged(run: Run, *sources: Value) -> Table:
    table = Table(run.store.new(), any(isinstance(s, Table) and s.dated for s in sources))
    for source in sources:
        update(run, table, source)
    return table


def copied(run: Run, value: Value) -> Value:
    """Return the value with a copy in the place of each dict."""
    return mapped(value, lambda atom: merged(run, atom) if isinstance(atom, Table) else atom)


def from_keywords(run: Run, arguments: Arguments, names: list[str] | None = None) -> Table:
    chosen = arguments.keywords if names is None else names
    data: dict[Any, Value] = {name: arguments.keywords[name] for name in chosen}
    if arguments.more_keywords:
        data[OTHERS] = UNKNOWN
    return Table(run.store.new(data), written_at=dict(arguments.written_at))


def remove(run: Run, table: Table, key: Value) -> None:
    only = atoms(key)[0] if len(atoms(key)) == 1 else present(key)
    if isinstance(only, Const):
        run.store.write(table.slots, only.value, ABSENT)
    # A key of the user's choosing is one of the user's own. One that the release chose may be any.
    elif is_dated(key) or OTHERS not in table.slots.data or len(atoms(key)) > 1:
        lose_track(run, table)


def lose_track(run: Run, table: Table) -> None:
    for key, entry in table.entries():
        run.store.write(table.slots, key, doubted(entry))
    run.store.write(table.slots, OTHERS, UNKNOWN)


def item(run: Run, owner: Value, key: Value, default: Value = ABSENT) -> Value:
    if isinstance(owner, (Class, External)):
        return owner if isinstance(owner, Class) else vague_from(key)
    if isinstance(owner, Table):
        others = owner.slots.data.get(OTHERS, ABSENT)
        if not isinstance(key, Const):
            known = [entry for _, entry in owner.entries() if not isinstance(entry, Const)]
            return present(either([*known, others, default])) if known else vague_from(owner, key)
        entry = run.store.visible(owner.slots.data.get(key.value, ABSENT))
        if not owner.entries() and default is not ABSENT and not owner.dated:
            others = UNKNOWN
        fallback = either([default, others if others is ABSENT else vague_from(others)])
        found = or_else(entry, fallback)
        return UNKNOWN if found is ABSENT else present(found)
    if isinstance(owner, Items) and owner.items:
        if not owner.closed or not isinstance(key, Const):
            samples = [a for each in owner.items for a in atoms(each) if not isinstance(a, Const)]
            return present(either([*samples, ABSENT])) if samples else vague_from(owner)
        if type(key.value) is int and -len(owner.items) <= key.value < len(owner.items):
            return present(owner.items[key.value])
    return vague_from(owner, key)


def sliced(owner: Value, bounds: list[Value]) -> Value:
    try:
        span = slice(*map(plain, bounds))
        if isinstance(owner, Items) and owner.closed:
            return Items(owner.items[span], dated=owner.dated)
        return Const(plain(owner)[span], is_dated(owner))
    except (LookupError, TypeError, ValueError):
        return Items(owner.items, False, owner.dated) if type(owner) is Items else vague_from(owner)


def selected(run: Run, items: Items, others: Value, keep: bool) -> Items:
    """Return the items that are, or are not, among `others`."""
    kept: list[Value] = []
    for each in items.items:
        inside = chances(guards.compare(run, ast.In, present(each), others))
        stays, goes = inside if keep else inside[::-1]
        if stays and MAYBE in inside:
            kept.append(doubted(each))
        elif stays:
            kept.append(either([each, ABSENT] if goes else [each]))
    return Items(tuple(kept), items.closed, items.dated or is_dated(others))


def combine(run: Run, left: Value, kind: ast.operator, right: Value) -> Value:
    """Return the result of a binary operator."""
    if isinstance(kind, ast.BitOr) and Table in map(type, atoms(left) + atoms(right)):
        return merged(run, left, right)
    if isinstance(left, Items) and isinstance(right, Items):
        if isinstance(kind, (ast.Add, ast.BitOr)):
            return Items(left.items + right.items, left.closed and right.closed, left.dated)
        if isinstance(kind, (ast.BitAnd, ast.Sub)):
            return selected(run, left, right, keep=isinstance(kind, ast.BitAnd))
    try:
        result = ARITHMETIC[type(kind)](plain(left), plain(right))
    except (LookupError, TypeError):
        return vague_from(left, right)
    is_huge = isinstance(result, (str, bytes, tuple)) and len(result) > MAX_TEXT
    return UNKNOWN if is_huge else lift(result, is_dated(left) or is_dated(right))


def all_of(items: Items) -> Value:
    each = [chances(or_else(item, TRUE)) for item in items.items]
    if not items.closed:
        each.append(chances(vague_from(items)))
    true = min((true for true, _ in each), default=SURELY)
    return boolean(true, max((false for _, false in each), default=NEVER), is_dated(items))


def is_subset(run: Run, part: Value, whole: Value) -> Value:
    items = items_of(run, part)
    inside = (if_present(i, guards.compare(run, ast.In, present(i), whole)) for i in items.items)
    return all_of(Items(tuple(inside), items.closed, items.dated))


def any_of(items: Items) -> Value:
    opposite = tuple(if_present(each, guards.negated(present(each))) for each in items.items)
    return guards.negated(all_of(Items(opposite, items.closed, items.dated)))


def call_method(
    run: Run, receiver: Value, name: str, arguments: Arguments, place: tuple[str, int]
) -> Value:
    if isinstance(receiver, Table):
        return _dict_method(run, receiver, name, arguments, place)
    if isinstance(receiver, Items):
        if name in ("issubset", "issuperset"):
            pair = receiver, arguments.get(0)
            return is_subset(run, *(pair if name == "issubset" else pair[::-1]))
        if name in ("intersection", "difference"):
            return selected(run, receiver, arguments.get(0), keep=name == "intersection")
        return receiver if name == "copy" else vague_from(receiver, *arguments.values())
    if isinstance(receiver, Const) and name in PURE_METHODS:
        if isinstance(receiver.value, (str, re.Match, SpecifierSet)):
            try:
                result = getattr(receiver.value, name)(*map(plain, arguments.positional))
                if not (isinstance(result, str) and len(result) > MAX_TEXT):
                    return lift(result, any(map(is_dated, [receiver, *arguments.values()])))
            except (LookupError, TypeError, ValueError, AttributeError):
                pass
    return vague_from(receiver, *arguments.values())


def changed_list(run: Run, items: Items, name: str, arguments: Arguments) -> Items | None:
    """Return what a list or set holds after a method that changes it in place."""
    if name in ("append", "add"):
        new = present(arguments.get(0))
        closed = items.closed and isinstance(new, Const)
        return Items(tuple(dict.fromkeys([*items.items, new])), closed, items.dated)
    if name in ("extend", "update"):
        more = items_of(run, arguments.get(0))
        return Items(items.items + more.items, items.closed and more.closed, is_dated(more))
    if name in ("remove", "discard"):
        return selected(run, items, Items((arguments.get(0),)), keep=False)
    if name in ("pop", "clear", "insert"):
        return Items(tuple(map(doubted, items.items)), False, items.dated)
    return None


def _dict_method(
    run: Run, table: Table, name: str, arguments: Arguments, place: tuple[str, int]
) -> Value:
    key = arguments.get(0)
    if name in ("keys", "values", "items"):
        return _view(run, table, name)
    if name == "copy":
        return merged(run, table)
    if name in ("get", "pop", "setdefault"):
        default = arguments.get(1, default=ABSENT if name == "pop" else NONE)
        found = item(run, table, key, default)
        if name == "pop":
            remove(run, table, key)
        elif name == "setdefault":
            put(run, table, key, found, place)
        return found
    if name == "update":
        for source in (*arguments.positional, from_keywords(run, arguments)):
            update(run, table, source)
    elif name == "clear":
        for old, _ in table.entries():
            run.store.write(table.slots, old, ABSENT)
    elif name == "popitem":
        lose_track(run, table)
    return vague_from(table)


def from_pairs(run: Run, pairs: Items) -> Table:
    table = Table(run.store.new({} if pairs.closed else {OTHERS: UNKNOWN}))
    for each in pairs.items:
        pair = atoms(present(each))[0]
        if isinstance(pair, Items) and len(pair.items) == 2:
            put(run, table, pair.items[0], if_present(each, pair.items[1]), None)
        else:
            run.store.write(table.slots, OTHERS, UNKNOWN)
    return table
