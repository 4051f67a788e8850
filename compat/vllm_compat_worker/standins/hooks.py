"""Adjust a module in memory, right after it is first imported."""

from __future__ import annotations

import importlib.machinery
import inspect
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

Hook = Callable[[Any], None]


class AfterImport:
    """A meta path finder. A hook for a module that a release lacks never runs."""

    def __init__(self, *tables: dict[str, Hook]) -> None:
        self.tables = tables

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        hooks = [table[name] for table in self.tables if name in table]
        if not hooks:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_adjust(module: ModuleType) -> None:
            execute(module)
            for hook in hooks:
                hook(module)

        spec.loader.exec_module = execute_then_adjust  # type: ignore[method-assign]
        return spec


def replace_by_argument_names(module: Any, kernel: Callable[..., Any]) -> None:
    """Replace the module's function of the same name, whatever order its arguments have."""
    if not hasattr(module, kernel.__name__):
        return
    signature = inspect.signature(getattr(module, kernel.__name__))

    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return kernel(**bound.arguments)

    setattr(module, kernel.__name__, call)


def replacing(*kernels: Callable[..., Any]) -> Hook:
    """Replace those of these functions that the module defines, and has no CPU version of.

    An argument that a kernel does not know is passed only if it has left its default.
    """

    def replace_one(module: Any, kernel: Callable[..., Any], original: Any) -> None:
        signature, known = inspect.signature(original), kernel.accepted  # type: ignore[attr-defined]

        def call(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            given = {**bound.arguments.pop("kwargs", {}), **bound.arguments}
            for name, parameter in signature.parameters.items():
                if name not in known and given.get(name, parameter) is parameter.default:
                    del given[name]
            return kernel(**given)

        setattr(module, kernel.__name__, call)

    def replace(module: Any) -> None:
        for kernel in kernels:
            original = getattr(module, kernel.__name__, None)
            if getattr(original, "__module__", None) == module.__name__:
                replace_one(module, kernel, original)

    return replace


def supply_module(name: str, **members: Any) -> ModuleType:
    """Make `name` and its parents importable, with only these members."""
    module = sys.modules[name] = ModuleType(name)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    vars(module).update(members)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules.get(parent) or supply_module(parent), child, module)
    return module
