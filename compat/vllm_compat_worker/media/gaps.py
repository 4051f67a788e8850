"""Measure how far answers to media are apart. The host and the reproductions both use this."""

from __future__ import annotations

import math

from ..comparing import largest_gap
from ..protocol import MediaAnswer, MediaExpectation


def miscounted(expected: list[MediaExpectation]) -> list[int] | None:
    """The first counts of placeholders that differ: transformers', and then vLLM's."""
    return next((e["placeholders"] for e in expected if len({*e["placeholders"]}) > 1), None)


def media_gap(answers: list[MediaAnswer], expected: list[MediaExpectation]) -> float:
    if miscounted(expected):
        return math.inf
    return max(
        largest_gap(answer["generation"]["values"][: len(one["values"])], one["values"])
        for answer, one in zip(answers, expected)
    )
