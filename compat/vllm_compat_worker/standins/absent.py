"""Let vLLM's model files import the kernel compilers that a light environment leaves out.

Their kernels are then defined, as in a full environment. Using one is still an error.
"""

from __future__ import annotations

import importlib.machinery
import sys
import traceback
import types
from typing import Any

LIBRARIES = ("cutlass", "quack")


def _is_for_a_model_file() -> bool:
    """Whether a module of vLLM's is being imported on behalf of a model's file."""
    callers = [
        (frame.f_globals.get("__name__", ""), frame.f_code)
        for frame, _ in traceback.walk_stack(sys._getframe(1))
        if frame.f_code.co_filename != __file__ and "importlib" not in frame.f_code.co_filename
    ]
    is_importing = any(code.co_name == "<module>" and n.startswith("vllm.") for n, code in callers)
    return is_importing and any(name.startswith("vllm.models.") for name, _ in callers)


class Absent(types.ModuleType):
    """A module, and anything taken from it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self()

    def __call__(self, *args: Any, **kwargs: Any) -> Absent:
        if not _is_for_a_model_file():
            library = self.__name__.partition(".")[0]
            raise ModuleNotFoundError(f"No module named {library!r}", name=library)
        return self

    __getitem__ = __or__ = __ror__ = __call__


class Finder:
    """It goes last in `sys.meta_path`, so an installed library is found first."""

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] in LIBRARIES and _is_for_a_model_file():
            return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> Absent:
        return Absent(spec.name)

    def exec_module(self, module: Absent) -> None:
        pass
