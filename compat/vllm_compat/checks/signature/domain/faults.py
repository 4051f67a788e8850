"""What goes wrong at a place in the client, and which handlers would catch it."""

import builtins
from dataclasses import dataclass, field
from typing import Any

from .values import UNKNOWN, Value

BROAD = frozenset({"Exception", "BaseException"})
OTHER_BASES = {"PackageNotFoundError": "ModuleNotFoundError", "ValidationError": "ValueError"}


@dataclass(frozen=True)
class Break:
    """An exception that the client would raise. The interpreter carries it along its paths.

    One that gets past every handler and guard is reported as a `Fault`.
    """

    code: str
    name: str
    exception: str
    text: str  # The exception's message.
    message: str
    # What a reproduction needs; see `scripts.py`.
    probe: dict[str, Any] = field(default_factory=dict, compare=False)
    undecided: bool = False
    certain: bool = True  # Every path through the place ends in it.
    file: str = ""
    line: int = 0
    lines: tuple[int, int] = (0, 0)  # The statement around `line`.
    written_at: tuple[str, int] | None = None
    flags: frozenset[str] = frozenset()  # It happens only if these are true.
    # Where to look for what replaced the name: other names, or a module.
    neighbours: tuple[str, ...] = field(default=(), compare=False)

    @property
    def error(self) -> str:
        return f"{self.exception}: {self.text}"


@dataclass(eq=False)
class Failed(Value):
    """The result of an operation that raises. `value` lets the analysis go on past it."""

    faults: list[Break]
    value: Value = UNKNOWN


@dataclass(frozen=True)
class Unbound(Value):
    """A name whose import failed, under a handler that put nothing in its place."""

    fault: Break


def ancestors(exception: str) -> frozenset[str]:
    known = getattr(builtins, OTHER_BASES.get(exception, exception), Exception)
    bases = known.__mro__ if isinstance(known, type) else Exception.__mro__
    return frozenset({exception, *(base.__name__ for base in bases)})
