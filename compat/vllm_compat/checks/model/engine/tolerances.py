"""How far vLLM's numbers may be from those of transformers."""

import math
from collections.abc import Callable
from typing import Any

from vllm_compat.core.errors import Untested
from vllm_compat_worker.comparing import largest_gap

# float32 kernels agree to about 1e-5, and harmless variants of an activation to 1e-3.
# A wrong mask or rotation is off by more than 0.1.
FLOAT32_TOLERANCE = 0.01
ROUNDING_PER_POSITION = 2**-22
HALF_TOLERANCES = {"float16": 0.03, "bfloat16": 0.15}
HALF_NAMES = {"half": "float16", "float16": "float16", "bfloat16": "bfloat16", "auto": "bfloat16"}


def tolerance(engine_dtype: str, expected: Any, compute: Callable[[str], Any]) -> float:
    """Return the largest allowed gap. In half precision it grows with transformers' own rounding."""
    dtype = HALF_NAMES.get(engine_dtype)
    if dtype is None:
        return FLOAT32_TOLERANCE
    noise = largest_gap(expected, compute(dtype))
    if not math.isfinite(noise):
        raise Untested(
            f"The model overflows {dtype} in transformers too, so it needs another dtype."
        )
    return max(HALF_TOLERANCES[dtype], 4 * noise)


def relative_tolerance(engine_dtype: str) -> float:
    """For two answers to one prompt, as a share of the largest value."""
    return max(HALF_TOLERANCES.values()) if engine_dtype in HALF_NAMES else FLOAT32_TOLERANCE


def rounding_at(position: int) -> float:
    """What to allow besides. In float32, an angle's error grows with the position."""
    return position * ROUNDING_PER_POSITION
