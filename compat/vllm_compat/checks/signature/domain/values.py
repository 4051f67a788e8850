"""What an expression may stand for."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

# How surely a path is taken by some user. MAYBE hangs on the release in a way we cannot read.
NEVER, MAYBE, SURELY = 0, 1, 2
MAX_OPTIONS = 12


class Value:
    __slots__ = ()


@dataclass(frozen=True, eq=False)
class Unknown(Value):
    """The user's data or, if `doubtful`, something about the release that we could not read.

    Compared by identity, for speed: use the constants below.
    """

    doubtful: bool = False
    truth: bool | None = None


class Absent(Value):
    """An unbound name, or a key that a dict lacks."""


@dataclass(unsafe_hash=True, slots=True)
class Const(Value):
    value: Any
    dated: bool = False  # Derived from the release, as its version is.
    # For a None that stands in for a name whose import failed: that fault.
    instead_of: Any = field(default=None, compare=False)


@dataclass(frozen=True)
class Items(Value):
    """A list, tuple, set or iterator. Unless `closed`, the items are only samples."""

    items: tuple[Value, ...]
    closed: bool = True
    dated: bool = False


@dataclass(frozen=True)
class Wrapped(Value):
    """Yields `inner` on entry to a `with`."""

    inner: Value


@dataclass(frozen=True)
class External(Value):
    """Belongs to neither the client nor vLLM."""

    name: str


class Slots:
    """Mutable state: variables, attributes or dict entries. Changed only through the `Store`."""

    __slots__ = ("data",)

    def __init__(self, data: dict[Any, Value] | None = None) -> None:
        self.data = {} if data is None else data


class Variables(Slots):
    """A function's own. One that is set on only some paths is not read on the others."""

    __slots__ = ()


@dataclass(eq=False)
class Table(Value):
    """A dict. The key `OTHERS` stands for keys that we do not know."""

    slots: Slots
    dated: bool = False
    written_at: dict[Any, tuple[str, int]] = field(default_factory=dict)

    def entries(self) -> list[tuple[Any, Value]]:
        return [(key, value) for key, value in self.slots.data.items() if type(key) is not Marker]


@dataclass(eq=False)
class Reflection(Value):
    """What `inspect` or `dataclasses` would say about a part of the release."""

    attributes: dict[str, Value]


@dataclass(frozen=True)
class Method(Value):
    """A method of a built-in type."""

    receiver: Value
    name: str


class Marker:
    """A key that no program can spell."""


Conditions = frozenset[tuple[Hashable, Value]]
Option = tuple[Value, Conditions]


@dataclass(unsafe_hash=True, slots=True)
class Choice(Value):
    """One of several values, each with the conditions under which it was chosen."""

    options: tuple[Option, ...]


UNKNOWN: Value = Unknown()
DOUBTFUL: Value = Unknown(doubtful=True)
ABSENT: Value = Absent()
UNKNOWN_BUT: dict[bool, Value] = {truth: Unknown(truth=truth) for truth in (False, True)}
NONE, TRUE, FALSE = Const(None), Const(True), Const(False)
OTHERS, BORN, DOUBT = Marker(), Marker(), Marker()
ALWAYS: Conditions = frozenset()
IN_DOUBT: Conditions = frozenset({(DOUBT, TRUE)})


def options(value: Value) -> tuple[Option, ...]:
    return value.options if isinstance(value, Choice) else ((value, ALWAYS),)


def atoms(value: Value) -> list[Value]:
    return [atom for atom, _ in value.options] if isinstance(value, Choice) else [value]


def in_doubt(conditions: Conditions) -> bool:
    return not IN_DOUBT.isdisjoint(conditions)


def true_flags(conditions: Iterable[tuple[Hashable, Value]]) -> frozenset[str]:
    return frozenset(
        key[0]
        for key, value in conditions
        if isinstance(key, tuple) and (key[1], value) in (("", TRUE), ("Is None", FALSE))
    )


def choice(candidates: Iterable[Option]) -> Value:
    given = list(candidates)
    if len(given) == 1 and not given[0][1]:
        return given[0][0]
    merged: dict[Value, Conditions] = {}
    for value, outer in given:
        if type(value) is not Choice:
            known = merged.get(value)
            merged[value] = outer if known is None else known & outer
            continue
        for atom, inner in value.options:
            conditions = inner | outer if outer else inner
            known = merged.get(atom)
            merged[atom] = conditions if known is None else known & conditions
    if len(merged) > 1 and ABSENT not in merged and UNKNOWN in merged:
        # Beside the user's data, the user's constants decide nothing.
        for atom in [a for a in merged if _is_users_constant(a)]:
            merged[UNKNOWN] &= merged.pop(atom)
    if len(merged) > MAX_OPTIONS:
        vague: Value = vague_from(*merged)
        certain = any(not in_doubt(c) for atom, c in merged.items() if atom is not ABSENT)
        kept = {ABSENT: merged[ABSENT]} if ABSENT in merged else {}
        merged = {vague: ALWAYS if certain else IN_DOUBT, **kept}
    if len(merged) == 1:
        [(atom, conditions)] = merged.items()
        if not conditions or atom is ABSENT or (atom is UNKNOWN and not in_doubt(conditions)):
            return atom
    return Choice(tuple(merged.items())) if merged else UNKNOWN


def _is_users_constant(atom: Value) -> bool:
    if isinstance(atom, Const):
        return not atom.dated and atom.value is not None
    return isinstance(atom, Unknown) and atom.truth is not None


def either(values: Iterable[Value]) -> Value:
    return choice((value, ALWAYS) for value in values)


def mapped(value: Value, change: Callable[[Value], Value]) -> Value:
    """Return the value with each option changed, under the conditions that it had."""
    return choice((change(atom), conditions) for atom, conditions in options(value))


def allowed(value: Value, known: dict[Any, Value]) -> Value:
    """Return the value without the options whose conditions contradict what is known."""
    if not (known and isinstance(value, Choice)):
        return value
    kept = [
        option
        for option in value.options
        if not any(key in known and known[key] != wanted for key, wanted in option[1])
    ]
    return value if len(kept) == len(value.options) else choice(kept)


def doubted(value: Value) -> Value:
    return choice([(value, IN_DOUBT), (ABSENT, ALWAYS)])


def present(value: Value) -> Value:
    if not isinstance(value, Choice):
        return value
    return choice(option for option in value.options if option[0] is not ABSENT)


def presence(value: Value) -> tuple[int, int]:
    """Return how surely a key is there, and how surely it is missing."""
    chance = [NEVER, NEVER]
    for atom, conditions in options(value):
        side = atom is ABSENT
        chance[side] = max(chance[side], MAYBE if in_doubt(conditions) else SURELY)
    return chance[0], chance[1]


def is_dated(value: Value) -> bool:
    if value is UNKNOWN:
        return False
    if isinstance(value, Choice):
        return any(is_dated(atom) for atom, _ in value.options)
    if isinstance(value, Items):
        return value.dated or any(map(is_dated, value.items))
    if isinstance(value, Unknown):
        return value.doubtful
    return isinstance(value, Reflection) or getattr(value, "dated", False)


def as_dated(flag: Value) -> Value:
    is_flag = isinstance(flag, Const) and isinstance(flag.value, bool)
    return Const(plain(flag), dated=True) if is_flag else flag


def vague_from(*inputs: Value) -> Value:
    """Return the result of an operation that we do not model."""
    return DOUBTFUL if any(map(is_dated, inputs)) else UNKNOWN


def truth_of(atom: Value) -> bool | None:
    if isinstance(atom, Const):
        return bool(atom.value)
    if isinstance(atom, Unknown):
        return atom.truth
    if isinstance(atom, Items):
        is_exact = atom.closed and all(ABSENT not in atoms(item) for item in atom.items)
        return bool(atom.items) if is_exact else None
    return None if isinstance(atom, (Table, External, Absent)) else True


def chances(value: Value) -> tuple[int, int]:
    """Return how surely `value` can be true, and how surely false."""
    if value is UNKNOWN:
        return SURELY, SURELY
    true = false = NEVER
    for atom, conditions in options(value):
        truth = truth_of(atom)
        is_vague = atom == DOUBTFUL or (truth is None and is_dated(atom))
        level = MAYBE if is_vague or in_doubt(conditions) else SURELY
        true = true if truth is False else max(true, level)
        false = false if truth is True else max(false, level)
    return true, false


def boolean(true: int, false: int, dated: bool = False) -> Value:
    sides = ((True, true), (False, false))
    return choice(
        (Const(side, dated), IN_DOUBT if level == MAYBE else ALWAYS)
        for side, level in sides
        if level
    )


def plain(value: Value) -> Any:
    """Return the Python value, or raise LookupError."""
    if isinstance(value, Choice) and len(value.options) == 1:
        return plain(value.options[0][0])
    if isinstance(value, Const):
        return value.value
    if isinstance(value, Items) and value.closed:
        return tuple(plain(item) for item in value.items)
    raise LookupError


def text_of(value: Value) -> str | None:
    [atom, *others] = atoms(value)
    is_text = not others and isinstance(atom, Const) and isinstance(atom.value, str)
    return plain(atom) if is_text else None


def lift(thing: Any, dated: bool) -> Value:
    if isinstance(thing, (list, tuple, set, frozenset)):
        return Items(tuple(lift(item, dated) for item in thing), dated=dated)
    return Const(thing, dated) if isinstance(thing, Hashable) else Unknown(dated)
