"""Sample a tensor's bytes, and find NaN and infinity in them."""

from __future__ import annotations

import math
import struct

from .formats import DTYPES, Tensor

Span = tuple[int, int]  # A start and a size, in bytes.
# A value is NaN or infinite where these bits are all set: those of its last two bytes.
EXPONENTS = {
    "F16": (0x7C, 0x00),
    "BF16": (0x7F, 0x80),
    "F32": (0x7F, 0x80),
    "F64": (0x7F, 0xF0),
    "F8_E4M3": (0x7F, 0x00),
    "F8_E5M2": (0x7C, 0x00),
}
STRUCT_CODES = {"F16": "e", "F32": "f", "F64": "d"}
# For `bytes.translate`: 1 in place of each byte that has all the bits of the mask.
HAS_BITS = {
    mask: bytes(byte & mask == mask for byte in range(256))
    for masks in EXPONENTS.values()
    for mask in masks
}


def windows(tensor: Tensor, count: int, length: int) -> list[Span]:
    """`count` evenly spread spans of `length` values. The first and last values are among them.

    Tensors of one shape are sampled at the same values, whatever their types.
    """
    width = max(DTYPES[tensor.dtype][0] // 8, 1)
    values = tensor.size // width
    if values <= count * length:
        return [(tensor.start, tensor.size)]
    firsts = ((values - length) * n // (count - 1) for n in range(count))
    return [(tensor.start + first * width, length * width) for first in firsts]


def first_non_finite(data: bytes, dtype: str) -> str | None:
    """Return "NaN" or "infinity" for the first such value in `data`, or None."""
    if dtype not in EXPONENTS:
        return None
    width, (high, low) = DTYPES[dtype][0] // 8, EXPONENTS[dtype]
    suspects = data[width - 1 :: width].translate(HAS_BITS[high])
    index = suspects.find(1)
    while index >= 0:
        value = data[index * width : (index + 1) * width]
        if width == 1:
            return "NaN"
        if value[-2] & low == low:
            return "NaN" if math.isnan(decode(value, dtype)[0]) else "infinity"
        index = suspects.find(1, index + 1)
    return None


def decode(data: bytes, dtype: str) -> tuple[float, ...]:
    """The numbers in `data`, which has a floating-point type of 16 bits or more."""
    if dtype == "BF16":  # The upper half of a float32.
        wide = bytearray(2 * len(data))
        wide[2::4], wide[3::4] = data[0::2], data[1::2]
        data, dtype = bytes(wide), "F32"
    code = STRUCT_CODES[dtype]
    return struct.unpack(f"<{len(data) // struct.calcsize(code)}{code}", data)


def are_alike(first: bytes, first_dtype: str, second: bytes, second_dtype: str) -> bool:
    """Whether two samples hold the same numbers, but for the rounding of a narrower type."""
    if first_dtype == second_dtype or not {first_dtype, second_dtype} <= {"BF16", *STRUCT_CODES}:
        return first == second
    ours, theirs = decode(first, first_dtype), decode(second, second_dtype)
    return len(ours) == len(theirs) and all(
        math.isclose(value, theirs[index], rel_tol=2**-7, abs_tol=1e-6)
        for index, value in enumerate(ours)
    )
