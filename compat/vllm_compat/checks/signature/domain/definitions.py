"""Modules, classes and functions, of the client and of the release alike."""

from __future__ import annotations

import ast
import functools
from dataclasses import dataclass, field

from .outlines import FunctionNode, Outline, last_name
from .values import Slots, Value


@dataclass(frozen=True)
class Module(Value):
    name: str
    path: str  # Empty for a folder without `__init__.py`.
    dated: bool  # It is the release's.

    def __hash__(self) -> int:
        return hash(self.name)

    def absolute(self, level: int, name: str | None) -> str:
        """Return the module that `from ..name` means here."""
        if not level:
            return name or ""
        parts = self.name.split(".") + ["__init__"] * self.path.endswith("__init__.py")
        return ".".join([*parts[:-level], *([name] if name else [])])


@dataclass(eq=False)
class Scope:
    module: Module
    slots: Slots = field(default_factory=Slots)
    parent: Scope | None = None
    function: Function | None = None
    receiver: Value | None = None
    owner: Class | None = None  # Set in a class body.
    is_module: bool = False


@dataclass(eq=False)
class Class(Value):
    node: ast.ClassDef
    module: Module
    body: Outline
    closure: Scope | None = None

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def dated(self) -> bool:
        return self.module.dated


@dataclass(eq=False)
class Function(Value):
    node: FunctionNode  # For the release, only the header.
    module: Module
    lines: list[int]
    owner: Class | None = None
    closure: Scope | None = None

    @property
    def name(self) -> str:
        return f"{self.owner.name}.{self.node.name}" if self.owner else self.node.name

    @property
    def dated(self) -> bool:
        return self.module.dated

    @functools.cached_property
    def decorators(self) -> set[str]:
        return {last_name(decorator) for decorator in self.node.decorator_list}

    @property
    def is_property(self) -> bool:
        return any(name.endswith("property") for name in self.decorators)


@dataclass(frozen=True)
class Instance(Value):
    cls: Class
    exact: bool = False  # Otherwise it may be of a subclass.
    type_arguments: tuple[Value, ...] = ()
    slots: Slots | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Bound(Value):
    function: Function
    receiver: Value


@dataclass(frozen=True)
class Super(Value):
    after: Class
    receiver: Value


@dataclass(frozen=True)
class Imported(Value):
    """A name from another of the client's modules, which is read only when the name is used."""

    module: Module
    name: str


@dataclass(frozen=True)
class TypeVariable(Value):
    name: str
    default: Value
