"""Take kernels from Triton's interpreter where we can, and spare it the work that it repeats."""

from __future__ import annotations

import functools
import inspect
import sys
from types import SimpleNamespace
from typing import Any

import numpy

from ..hooks import Hook


def tune_without_a_driver(triton: Any) -> None:
    """Some Tritons look for a GPU to time kernels on as soon as one is defined."""
    if "do_bench" in inspect.signature(triton.autotune).parameters:
        triton.autotune = functools.partial(triton.autotune, do_bench=lambda *args, **kwargs: [0.0])


def interpret_quickly(interpreter: Any) -> None:
    # It checks each sum for overflow, which compiled kernels do not.
    options = getattr(getattr(interpreter, "interpreter_builder", None), "options", None)
    if hasattr(options, "sanitize_overflow"):
        object.__setattr__(options, "sanitize_overflow", False)
    if hasattr(interpreter, "_patch_lang"):
        _switch_language_once(interpreter)
    if hasattr(interpreter, "_get_np_dtype"):
        _remember_dtypes(interpreter)


def launch_directly(triton: Any) -> None:
    """Give each launch to `direct.py` first."""
    tune_without_a_driver(triton)
    function: Any = getattr(
        sys.modules.get("triton.runtime.interpreter"), "InterpretedFunction", None
    )
    # NumPy 1 chooses the type of a result by its value.
    if not inspect.isfunction(getattr(function, "run", None)) or numpy.__version__.startswith("1."):
        return
    from . import direct

    interpret = function.run

    @functools.wraps(interpret)
    def run(self: Any, *given: Any, **named: Any) -> Any:
        is_plain = not (named.get("warmup") or getattr(self, "pre_run_hooks", None))
        if is_plain and direct.has_run(self.fn, named.get("grid"), given, named):
            return None
        return interpret(self, *given, **named)

    function.run = run


def _switch_language_once(interpreter: Any) -> None:
    """Each launch switches `triton.language` to the interpreter and back. Nothing here compiles."""
    switch, done = interpreter._patch_lang, set[str]()
    kept = SimpleNamespace(restore=lambda: None)

    def switch_once(kernel: Any) -> Any:
        if kernel.__module__ not in done:
            switch(kernel)
            done.add(kernel.__module__)
        return kept

    interpreter._patch_lang = switch_once


def _remember_dtypes(interpreter: Any) -> None:
    look_up, known = interpreter._get_np_dtype, dict[str, Any]()

    def numpy_dtype(dtype: Any) -> Any:
        name = dtype.scalar.name
        if name not in known:
            known[name] = look_up(dtype)
        return known[name]

    interpreter._get_np_dtype = numpy_dtype


HOOKS: dict[str, Hook] = {
    "triton": launch_directly,
    "triton.runtime.interpreter": interpret_quickly,
}
