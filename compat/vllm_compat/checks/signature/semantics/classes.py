"""Inheritance, and the members that a class has."""

import ast
import functools
from dataclasses import dataclass

from ..domain.definitions import Class, Function, Scope
from ..domain.outlines import FunctionNode, last_name, statement_of
from ..domain.values import ABSENT, UNKNOWN, External, Value, atoms
from . import modules
from .run import Run

# Bases from elsewhere that add nothing which a client would ask for by a public name.
PLAIN_BASES = {"object", "ABC", "Generic", "Protocol", "Struct", "Enum", "IntEnum", "NamedTuple"}
EXTENSIBLE = {"ABC", "Protocol", "ABCMeta"}


@dataclass(frozen=True)
class Lineage:
    # In resolution order. A base that we cannot read is its dotted name, or "?".
    order: tuple[Class | str, ...]

    @functools.cached_property
    def classes(self) -> list[Class]:
        return [base for base in self.order if isinstance(base, Class)]

    @functools.cached_property
    def foreign(self) -> set[str]:
        return {base.rpartition(".")[2] for base in self.order if isinstance(base, str)}

    @property
    def is_complete(self) -> bool:
        return self.foreign <= PLAIN_BASES

    @property
    def in_release(self) -> bool:
        return any(cls.dated for cls in self.classes)


def body_scope(cls: Class) -> Scope:
    return Scope(cls.module, parent=cls.closure, owner=cls)


def lineage(run: Run, cls: Class) -> Lineage:
    def linearize() -> Lineage:
        order: list[Class | str] = [cls]
        for node in cls.node.bases:
            named = node.value if isinstance(node, ast.Subscript) else node
            [found, *others] = atoms(run.peek(named, cls.closure or Scope(cls.module)))
            if isinstance(found, Class) and not others:
                order += lineage(run, found).order
            else:
                order.append(found.name if isinstance(found, External) and not others else "?")
        # A shared base comes after all that derive from it.
        last = reversed(dict.fromkeys(reversed(order)))
        return Lineage((cls, *(base for base in last if base is not cls)))

    return run.remember(("lineage", cls), linearize, Lineage((cls, "?")), cls.dated)


def heirs(run: Run, base: Class) -> list[Class]:
    """Return the client's subclasses of one of its own classes."""
    if run.heirs.get(base, (-1,))[0] != len(run.classes):
        # Which of its own classes derive from which does not change with the release.
        with run.unnoticed():
            found = [cls for cls in run.classes if base in lineage(run, cls).order[1:]]
        run.heirs[base] = len(run.classes), found
    return run.heirs[base][1]


def defined_in(run: Run, cls: Class, name: str) -> Value:
    bindings = [b for b in cls.body["names"].get(name, ()) if not b.get("typing_only")]
    if not bindings:
        return ABSENT
    return run.remember(
        (cls, name),
        lambda: modules.bound_value(run, bindings, name, body_scope(cls)),
        UNKNOWN,
        cls.dated,
    )


def member(run: Run, cls: Class, name: str, after: Class | None = None) -> Value:
    """Return the class attribute, ABSENT, or UNKNOWN where a base that we cannot read may have it."""
    order = lineage(run, cls).order
    for base in order[order.index(after) + 1 :] if after in order else order:
        if isinstance(base, Class):
            if (patched := run.flow.patched.data.get((base, name))) is not None:
                return patched
            if (found := defined_in(run, base, name)) is not ABSENT:
                return found
        elif name == "__init__" and base.rpartition(".")[2] not in PLAIN_BASES:
            return UNKNOWN
    return ABSENT


def method(run: Run, cls: Class, name: str, after: Class | None = None) -> Function | None:
    found = member(run, cls, name, after)
    return found if isinstance(found, Function) else None


def member_names(run: Run, cls: Class, with_fields: bool) -> list[str]:
    bodies = [base.body for base in lineage(run, cls).classes]
    fields = [name for body in bodies for name in body["fields"]] if with_fields else []
    return [*(name for body in bodies for name in body["names"]), *fields]


def has_unlisted_members(run: Run, cls: Class, name: str, on_instance: bool) -> bool:
    family = lineage(run, cls)
    if not family.is_complete or (name.startswith("__") and name.endswith("__")):
        return True
    if family.foreign & {"Enum", "IntEnum", "NamedTuple"}:
        if on_instance or name.startswith("_"):
            return True
    return any(
        (on_instance and (base.body["dynamic"] or "__getattr__" in base.body["names"]))
        or has_metaclass(base)
        or "__init_subclass__" in base.body["names"]
        for base in family.classes
    )


def has_metaclass(cls: Class) -> bool:
    return any(k.arg == "metaclass" and last_name(k.value) != "ABCMeta" for k in cls.node.keywords)


def is_meant_as_base(run: Run, cls: Class) -> bool:
    """Return whether something annotated with this class is likely to be of a subclass."""
    if not cls.dated or "Base" in cls.name or cls.name.endswith("Mixin"):
        return True
    heads = [*cls.node.bases, *(keyword.value for keyword in cls.node.keywords)]
    if EXTENSIBLE & set(map(last_name, heads)):
        return True
    bindings = (b for found in run.release.outline(cls.module)["names"].values() for b in found)
    headers = (statement_of(b) for b in bindings if "body" in b)
    if any(cls.name in map(last_name, getattr(header, "bases", ())) for header in headers):
        return True
    # As `Platform` does: its subclasses lie in other modules.
    return cls.module.name.rpartition(".")[2] in ("interface", "interfaces", "base", "abstract")


def abstract_methods(run: Run, cls: Class) -> list[Function]:
    family = lineage(run, cls)
    if not family.is_complete or not family.foreign & EXTENSIBLE:
        return []
    names = {
        name: None
        for base in family.classes
        for name, bindings in base.body["names"].items()
        if base.dated and "abstractmethod" in bindings[-1]["code"]
    }
    found = (method(run, cls, name) for name in names)
    return [f for f in found if f and f.dated and "abstractmethod" in f.decorators]


def type_parameters(cls: Class) -> list[str]:
    for base in cls.node.bases:
        if isinstance(base, ast.Subscript) and last_name(base) in ("Generic", "Protocol"):
            parts = base.slice.elts if isinstance(base.slice, ast.Tuple) else [base.slice]
            return list(map(last_name, parts))
    return []


def methods_of(run: Run, cls: Class) -> list[Function]:
    bound = cls.body["names"]
    names = [name for name in bound if isinstance(statement_of(bound[name][-1]), FunctionNode)]
    return [found for name in names if isinstance(found := defined_in(run, cls, name), Function)]
