"""State that can be rolled back, so that both sides of a branch start from the same place."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from .values import (
    ABSENT,
    ALWAYS,
    BORN,
    DOUBT,
    IN_DOUBT,
    MAYBE,
    TRUE,
    Conditions,
    Slots,
    Value,
    Variables,
    allowed,
    choice,
)

Changes = dict[tuple[Slots, Hashable], Value]
# Where a path left off, and the value that it produced.
Exit = tuple[Changes, Value]


class PathEnd(Exception):
    """The path returned, raised or jumped. Its `Exit` is already with whoever resumes it."""


class Store:
    def __init__(self) -> None:
        self.log: list[tuple[Slots, Hashable, Value]] = []
        # The conditions known to hold here.
        self.path = Slots()
        self.met_doubt = False
        # Paths that left in doubt. What comes after them is in doubt too.
        self.escapes = 0

    def new(self, data: dict[Any, Value] | None = None, kind: type[Slots] = Slots) -> Slots:
        slots = kind(data)
        self.write(slots, BORN, TRUE)
        return slots

    def write(self, slots: Slots, key: Hashable, value: Value) -> None:
        data = slots.data
        self.log.append((slots, key, data.get(key, ABSENT)))
        if value is ABSENT:
            data.pop(key, None)
        else:
            data[key] = value

    def mark(self) -> int:
        return len(self.log)

    def since(self, mark: int) -> Changes:
        return {(slots, key): slots.data.get(key, ABSENT) for slots, key, _ in self.log[mark:]}

    def undo(self, mark: int) -> None:
        while len(self.log) > mark:
            _put(*self.log.pop())

    def undo_to_older_objects(self) -> None:
        """Keep what this store created, and restore all that was there before it."""
        born = {slots for slots, key, _ in self.log if key is BORN}
        for slots, key, old in reversed(self.log):
            if slots not in born:
                _put(slots, key, old)
        self.log.clear()

    @property
    def in_doubt(self) -> bool:
        return DOUBT in self.path.data

    def doubt(self) -> None:
        self.met_doubt = True
        self.write(self.path, DOUBT, TRUE)

    def visible(self, value: Value) -> Value:
        """Drop the options that were chosen under conditions which do not hold here."""
        return allowed(value, self.path.data)

    def fork(self, *branches: tuple[int, Callable[[], Value]]) -> Value:
        """Take each branch that has a chance, and join those that come back."""
        runnable = [branch for branch in branches if branch[0]]
        if len(runnable) == 1:
            return runnable[0][1]()
        mark, escapes, exits = self.mark(), self.escapes, []
        for level, take in runnable:
            try:
                if level == MAYBE:
                    self.doubt()
                value = take()
                exits.append((self.since(mark), value))
            except PathEnd:
                pass
            self.undo(mark)
        return self.merge(exits, all_came_back=self.escapes == escapes)

    def leave(self) -> PathEnd:
        self.escapes += self.in_doubt
        return PathEnd()

    def merge(self, exits: Sequence[Exit], all_came_back: bool = False) -> Value:
        if not exits:
            raise PathEnd
        if len(exits) == 1:
            for (slots, key), value in exits[0][0].items():
                self.write(slots, key, value)
            return exits[0][1]
        path = self.path
        facts = [
            frozenset((k, v) for (s, k), v in changes.items() if s is path) for changes, _ in exits
        ]
        common = frozenset.intersection(*facts)
        # Doubt about which way was taken ends where all the ways meet, and stays with the values.
        is_settled = all_came_back and not self.in_doubt
        common -= IN_DOUBT if is_settled else ALWAYS
        conditions = [frozenset(f for f in known - common if f[1] is not ABSENT) for known in facts]
        sides = [(changes, when) for (changes, _), when in zip(exits, conditions, strict=True)]
        holders: dict[Slots, list[tuple[Changes, Conditions]]] = {}
        for place in {place: None for changes, _ in exits for place in changes}:
            slots, key = place
            if slots is path:
                value = exits[0][0].get(place, ABSENT)
                if (key, value) in common:
                    self.write(path, key, value)
                elif key in path.data and any(
                    changes.get(place, path.data[key]) != path.data[key] for changes, _ in exits
                ):
                    self.write(path, key, ABSENT)
                continue
            if slots not in holders:
                # An object that one branch made has no state on the others.
                holders[slots] = [side for side in sides if (slots, BORN) in side[0]] or sides
            old = slots.data.get(key, ABSENT)
            values = [(changes.get(place, old), when) for changes, when in holders[slots]]
            if old is ABSENT and type(slots) is Variables and type(key) is str:
                values = [option for option in values if option[0] is not ABSENT] or values
            value = values[0][0]
            for other, _ in values:
                if other is not value:
                    value = choice(values)
                    break
            if value is not old:
                self.write(slots, key, value)
        return choice(zip((value for _, value in exits), conditions, strict=True))


def _put(slots: Slots, key: Hashable, value: Value) -> None:
    if value is ABSENT:
        slots.data.pop(key, None)
    else:
        slots.data[key] = value
