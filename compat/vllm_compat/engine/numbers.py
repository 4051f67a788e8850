"""Compare nested lists of numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ..errors import Untested
from .trial import Trial

# float32 kernels agree to about 1e-5, and harmless variants of an activation to 1e-3.
# A wrong mask or rotation is off by more than 0.1.
FLOAT32_TOLERANCE = 0.01
HALF_TOLERANCES = {"float16": 0.03, "bfloat16": 0.15}
HALF_NAMES = {"half": "float16", "float16": "float16", "bfloat16": "bfloat16", "auto": "bfloat16"}


def shape(values: Any) -> tuple[int, ...]:
    return (len(values), *shape(values[0])) if isinstance(values, list) and values else ()


def flatten(values: Any) -> list[float]:
    return [x for inner in values for x in flatten(inner)] if isinstance(values, list) else [values]


def largest_gap(first: Any, second: Any) -> float:
    """Infinite where the sizes differ or a value is not a number."""
    ours, theirs = flatten(first), flatten(second)
    if len(ours) != len(theirs) or not ours:
        return math.inf
    gaps = [0 if a == b else abs(a - b) for a, b in zip(ours, theirs, strict=True)]
    return math.inf if any(map(math.isnan, gaps)) else max(gaps)


def tolerance(trial: Trial, expected: Any, compute: Callable[[str], Any]) -> float:
    """In half precision, allow a few times what rounding does to transformers itself."""
    dtype = HALF_NAMES.get(trial.options["dtype"])
    if dtype is None:
        return FLOAT32_TOLERANCE
    noise = largest_gap(expected, compute(dtype))
    if not math.isfinite(noise):
        raise Untested(
            f"The model overflows {dtype} in transformers too, so it needs another dtype."
        )
    return max(HALF_TOLERANCES[dtype], 4 * noise)
