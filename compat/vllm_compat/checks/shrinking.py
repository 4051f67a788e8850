"""Cut an input down to the smallest one that still shows its fault."""

from collections.abc import Callable, Iterable
from typing import TypeVar

Input = TypeVar("Input")
Found = TypeVar("Found")


def shrink(
    failing: Input,
    fault: Found,
    smaller: Callable[[Input], Iterable[Input]],
    same_fault: Callable[[Input], Found | None],
    max_tries: int,
) -> tuple[Input, Found]:
    """Return the smallest input found that still has the fault, and the fault as it shows there.

    `smaller` yields inputs that are one step smaller, the boldest first. `same_fault` tries one,
    and returns None unless it fails in the same way. It is called at most `max_tries` times.
    """
    tries = iter(range(max_tries))
    while True:
        for _, candidate in zip(tries, smaller(failing), strict=False):
            if (found := same_fault(candidate)) is not None:
                failing, fault = candidate, found
                break
        else:
            return failing, fault
