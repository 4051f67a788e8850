"""The ways in which work stops short of a verdict. Each message is one sentence."""

import difflib
from collections.abc import Iterable

from .secrets import scrub


class Stop(Exception):
    """The base of our exceptions. Its message never shows a secret."""

    def __str__(self) -> str:
        return scrub(super().__str__())


class UsageError(Stop):
    """The input is wrong, and the user can put it right."""


class NoVerdict(Stop):
    """Ends a cell that is neither a pass nor a failure."""

    status: str

    def __init__(self, message: str, rule: str | None = None) -> None:
        """`rule` names the rule of blame that decided so."""
        super().__init__(message)
        self.rule = rule


class HarnessError(NoVerdict):
    """Our own trouble, or the network's. It says nothing about compatibility."""

    status = "error"


class Killed(HarnessError):
    """A worker's process was ended from outside, so its work is worth one more try."""


class Untested(NoVerdict):
    """The cell needs something that this machine or this run lacks."""

    status = "untested"


class NoUsableGpu(Untested):
    """The cell needs a GPU that is missing or unfit. With `--require-gpu` this is an error."""


class Unsupported(NoVerdict):
    """The release says clearly that it does not do this."""

    status = "unsupported"


def nearest(value: str, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the valid value that `value` may be a misspelling of."""
    by_lower = {candidate.lower(): candidate for candidate in valid}
    matches = difflib.get_close_matches(value.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def suggesting(problem: str, value: str, valid: Iterable[str]) -> UsageError:
    match = nearest(value, valid)
    return UsageError(f"{problem}; did you mean {match!r}?" if match else f"{problem}.")


def choose(what: str, value: str, valid: Iterable[str]) -> str:
    """Return the valid spelling of `value`, whatever its letter case."""
    choices = list(valid)
    for choice in choices:
        if choice.lower() == value.strip().lower():
            return choice
    if nearest(value, choices):
        raise suggesting(f"Unknown {what} {value!r}", value, choices)
    raise UsageError(f"Unknown {what} {value!r}; use one of {', '.join(choices)}.")
