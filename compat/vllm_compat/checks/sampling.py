"""Seeded examples of a Hypothesis strategy. `generation` runs the modules that use this."""

from typing import TypeVar

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis.strategies import SearchStrategy

T = TypeVar("T")


def distinct_examples(strategy: SearchStrategy[T], count: int) -> list[T]:
    drawn: list[T] = []

    @seed(0)
    @settings(
        max_examples=count,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        deadline=None,
    )
    @given(strategy)
    def keep(example: T) -> None:
        if example not in drawn:
            drawn.append(example)

    keep()
    return drawn
