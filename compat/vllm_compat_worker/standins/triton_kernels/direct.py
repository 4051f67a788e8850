"""Run a kernel's own Python over `language.py`, or else say that the interpreter must."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
import torch
import triton.language as tl

from .language import LANGUAGE, LAUNCH, Block, Pointer

CONSTANTS = (int, float, str, tuple, type(None), tl.dtype)
# Those that have once needed more than `language.py` has.
LEFT_TO_INTERPRETER: set[Callable[..., Any]] = set()


def has_run(kernel: FunctionType, grid: Any, given: Any, named: dict[str, Any]) -> bool:
    """Launch the kernel. Where that fails for any reason, undo its stores and return False."""
    if kernel in LEFT_TO_INTERPRETER:
        return False
    LAUNCH.overwritten = []
    try:
        with np.errstate(all="ignore"):
            _launch(kernel, grid, given, named)
    except Exception:
        undo_stores()
        LEFT_TO_INTERPRETER.add(kernel)
        return False
    return True


def undo_stores() -> None:
    for memory, places, values in reversed(LAUNCH.overwritten):
        memory[places] = values


def _launch(kernel: FunctionType, grid: Any, given: Any, named: dict[str, Any]) -> None:
    signature, constants = _parameters(kernel)
    call = signature.bind(*given, **{k: v for k, v in named.items() if k in signature.parameters})
    call.apply_defaults()
    sizes = grid(call.arguments) if callable(grid) else grid
    LAUNCH.grid = (*sizes, 1, 1)[:3]
    run = _over_numpy(kernel)
    arguments = {
        name: _unwrapped(value) if name in constants else _argument(value)
        for name, value in call.arguments.items()
    }
    for program in itertools.product(*map(range, LAUNCH.grid)):
        LAUNCH.program = program
        run(**arguments)


@functools.cache
def _parameters(kernel: FunctionType) -> tuple[inspect.Signature, set[str]]:
    """Return the signature, and the names of the parameters that are fixed at compile time."""
    constants = {name for name, kind in kernel.__annotations__.items() if "constexpr" in str(kind)}
    return inspect.signature(kernel), constants


@functools.cache
def _over_numpy(kernel: FunctionType) -> FunctionType:
    """Return a copy that sees our language, other kernels and constants, and no other global."""
    names: dict[str, Any] = {}
    for name in kernel.__globals__.keys() & kernel.__code__.co_names:
        value = _unwrapped(kernel.__globals__[name])
        if value is tl:
            names[name] = LANGUAGE
        elif type(value).__name__ == "InterpretedFunction":
            names[name] = _over_numpy(value.fn)
        elif isinstance(value, CONSTANTS):
            names[name] = value
    defaults = tuple(map(_unwrapped, kernel.__defaults__ or ()))
    return FunctionType(kernel.__code__, names, kernel.__name__, defaults)


def _unwrapped(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def _argument(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.is_cpu:
        return Pointer.at(np.int64(value.data_ptr()), _numpy_type(value.dtype))
    if type(value) is bool:
        return Block(np.bool_(value))
    if type(value) is int:
        return Block(np.int32(value) if abs(value) < 2**32 else np.int64(value))
    if value is None or type(value) is float:
        return value
    raise NotImplementedError(f"an argument of type {type(value).__name__}")


@functools.cache
def _numpy_type(dtype: torch.dtype) -> Any:
    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
