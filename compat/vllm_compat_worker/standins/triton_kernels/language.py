"""The common part of `triton.language`, straight on NumPy.

Triton's interpreter works out the types of every operation, which takes far longer than
the operation. Whatever is not here raises, and `direct.py` then leaves the kernel to it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl

# NumPy computes with these as Triton does. The other integers can only be moved and cast.
COMPUTED = {"int1": "?", "int32": "i4", "int64": "i8", "fp32": "f4", "fp64": "f8"}
MOVED = {"int8": "i1", "uint8": "u1", "int16": "i2", "uint16": "u2", "uint32": "u4", "uint64": "u8"}
NUMPY_TYPES = {name: np.dtype(code) for name, code in {**COMPUTED, **MOVED}.items()}
TRITON_TYPES = {dtype: tl.dtype(name) for name, dtype in NUMPY_TYPES.items()}
DOUBLE = np.dtype("f8")
ADDRESSES = 2**56

# The launch that is running: its grid, the program within it, and what its stores overwrote.
LAUNCH = SimpleNamespace(grid=(), program=(), overwritten=[])


class Moved:
    """A number or a block of numbers."""

    __slots__ = ("data",)

    def __init__(self, data: Any) -> None:
        self.data = data

    @property
    def dtype(self) -> Any:
        return TRITON_TYPES[self.data.dtype]

    def to(self, dtype: Any) -> Any:
        if dtype.is_ptr():
            return Pointer.at(self.data.astype(np.int64), NUMPY_TYPES[dtype.element_ty.name])
        return _typed(self.data.astype(NUMPY_TYPES[dtype.name]))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    def __bool__(self) -> bool:
        return bool(self.data)

    def __eq__(self, other: object) -> Any:
        raise NotImplementedError("Python would compare the objects")


class Block(Moved):
    """One that can be computed with. Its operators are added below."""

    __slots__ = ()

    def __index__(self) -> int:
        return operator.index(self.data)

    def __getitem__(self, axes: Any) -> Block:
        return Block(self.data[axes])


class Pointer:
    """One pointer or a block of them, as places in `memory`."""

    __slots__ = ("memory", "places")

    def __init__(self, memory: Any, places: Any) -> None:
        self.memory, self.places = memory, places

    @staticmethod
    def at(addresses: Any, dtype: Any) -> Pointer:
        places, rest = divmod(addresses, dtype.itemsize)
        if rest.any():
            raise NotImplementedError("an address that is not aligned")
        return Pointer(_memory_as(dtype), places - 1)

    @property
    def dtype(self) -> Any:
        return tl.pointer_type(TRITON_TYPES[self.memory.dtype])

    def to(self, dtype: Any) -> Any:
        return Block((self.places + 1) * self.memory.itemsize).to(dtype)

    def __add__(self, steps: Any) -> Pointer:
        return Pointer(self.memory, self.places + _data(steps))

    __radd__ = __add__

    def __sub__(self, steps: Any) -> Pointer:
        return Pointer(self.memory, self.places - _data(steps))

    def __getitem__(self, axes: Any) -> Pointer:
        return Pointer(self.memory, self.places[axes])

    __eq__ = Moved.__eq__


@functools.cache
def _memory_as(dtype: Any) -> Any:
    """All of the process's memory, since kernels also load addresses. No array may start at 0."""
    size = dtype.itemsize
    layout = {"data": (size, False), "shape": (ADDRESSES // size,), "typestr": dtype.str}
    return np.asarray(SimpleNamespace(__array_interface__={**layout, "version": 3}))


def _typed(data: Any) -> Moved:
    return Block(data) if TRITON_TYPES[data.dtype].name in COMPUTED else Moved(data)


def _data(value: Any) -> Any:
    if type(value) is Block:
        return value.data
    if type(value) in (int, float, bool):
        return value
    raise NotImplementedError(f"arithmetic with {type(value).__name__}")


def _computing(function: Callable[..., Any]) -> Callable[..., Any]:
    def compute(*operands: Any) -> Any:
        if type(operands[-1]) is Pointer:
            return NotImplemented
        given = [_data(operand) for operand in operands]
        result = function(*given)
        # Triton turns integers and Python's numbers into float32, and NumPy into float64.
        if result.dtype is DOUBLE and all(getattr(x, "dtype", 0) is not DOUBLE for x in given):
            result = result.astype(np.float32)
        return Block(result)

    return compute


def _add(left: Any, right: Any) -> Any:
    if (result := left + right).dtype.kind == "b":
        raise NotImplementedError("a sum of truth values, which wraps around")
    return result


def _add_operators() -> None:
    """Division rounds towards zero, as in C."""
    plain = ("sub", "mul", "truediv", "and", "or", "xor", "lshift", "rshift")
    binary = {name: getattr(operator, f"__{name}__") for name in plain}
    binary.update(add=_add, mod=np.fmod, floordiv=lambda a, b: (a - np.fmod(a, b)) // b)
    for name, function in binary.items():
        setattr(Block, f"__{name}__", _computing(function))
        setattr(Block, f"__r{name}__", _computing(lambda a, b, f=function: f(b, a)))
    for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "invert"):
        setattr(Block, f"__{name}__", _computing(getattr(operator, name)))


def _chosen(pointer: Pointer, mask: Any, values: Any) -> tuple[Any, Any, Any]:
    """Return the places, the mask and the values, in one shape and in the pointer's type."""
    places, mask = pointer.places, np.True_ if mask is None else np.asarray(_data(mask), bool)
    values = np.asarray(values.data if isinstance(values, Moved) else _data(values))
    if mask.ndim and mask.shape != places.shape:
        places, mask = np.broadcast_arrays(places, mask)
    spread = np.empty(places.shape, pointer.memory.dtype)
    spread[...] = values
    return places[mask], mask, spread


def load(
    pointer: Pointer, mask: Any = None, other: Any = None, *, eviction_policy: str = ""
) -> Moved:
    if mask is None:
        return _typed(pointer.memory[pointer.places])
    places, mask, values = _chosen(pointer, mask, 0 if other is None else other)
    values[mask] = pointer.memory[places]
    return _typed(values)


def store(pointer: Pointer, value: Any, mask: Any = None, *, eviction_policy: str = "") -> None:
    places, mask, values = _chosen(pointer, mask, value)
    LAUNCH.overwritten.append((pointer.memory, places, pointer.memory[places]))
    pointer.memory[places] = values[mask]


def arange(start: int, end: int) -> Block:
    if type(start) is not int or type(end) is not int or bin(end - start).count("1") != 1:
        raise NotImplementedError("a range that Triton refuses")
    return Block(np.arange(start, end, dtype=np.int32))


def full(shape: Any, value: Any, dtype: Any) -> Moved:
    return _typed(np.full(shape, _data(value), NUMPY_TYPES[dtype.name]))


def _reducing(function: Callable[..., Any]) -> Callable[..., Block]:
    def reduce(block: Block, axis: int | None = None, *, keep_dims: bool = False) -> Block:
        data = _data(block)
        dtype = np.int32 if data.dtype.kind == "b" else data.dtype
        return Block(function(data, axis=axis, dtype=dtype, keepdims=keep_dims))

    return reduce


def _steps(*bounds: Any, num_stages: int | None = None) -> range:
    return range(*bounds)


_add_operators()
MATH = {name: _computing(getattr(np, name)) for name in ("abs", "exp", "floor", "log", "sqrt")}
LANGUAGE = SimpleNamespace(
    **{name: value for name, value in vars(tl).items() if isinstance(value, tl.dtype)},
    **MATH,
    arange=arange,
    cast=lambda value, dtype: value.to(dtype),
    cdiv=lambda a, b: (a + b - 1) // b,
    debug_barrier=lambda: None,
    full=full,
    load=load,
    math=SimpleNamespace(**MATH),
    max=_reducing(np.fmax.reduce),
    maximum=_computing(np.fmax),
    min=_reducing(np.fmin.reduce),
    minimum=_computing(np.fmin),
    multiple_of=lambda value, _: value,
    num_programs=lambda axis: Block(np.int32(LAUNCH.grid[axis])),
    pointer_type=tl.pointer_type,
    program_id=lambda axis: Block(np.int32(LAUNCH.program[axis])),
    range=_steps,
    rsqrt=_computing(lambda x: 1 / np.sqrt(x)),
    sigmoid=_computing(lambda x: 1 / (1 + np.exp(-x))),
    static_range=range,
    store=store,
    sum=_reducing(np.add.reduce),
    where=_computing(np.where),
    zeros=lambda shape, dtype: full(shape, 0, dtype),
)
