"""What a type annotation says about a value."""

import ast
import functools
from dataclasses import dataclass

from ..domain.definitions import Class, Instance, Scope, TypeVariable
from ..domain.outlines import last_name, nodes_in, parse_statement
from ..domain.values import NONE, UNKNOWN, Items, Value, atoms, either, mapped
from .run import Run

UNIONS = {"Union", "Optional"}
TRANSPARENT = {"Annotated", "Final", "ClassVar", "Required", "NotRequired", "Awaitable"}
CONTAINERS = {
    *("list", "List", "set", "Set", "Sequence", "Iterable", "Iterator", "Generator", "Collection"),
    *("AsyncIterable", "AsyncIterator", "AsyncGenerator", "GenericSequence", "deque", "Deque"),
}
UNTELLING = {
    *UNIONS,
    *CONTAINERS,
    *("int", "str", "float", "bool", "bytes", "dict", "Dict", "tuple", "Tuple", "Any", "Callable"),
    *("torch", "Tensor"),
}
MAX_DEPTH = 6


@dataclass(eq=False)
class Alias(Value):
    node: ast.expr
    scope: Scope


def is_alias(node: ast.expr) -> bool:
    if isinstance(node, ast.BinOp):
        return isinstance(node.op, ast.BitOr)
    return isinstance(node, ast.Subscript) and last_name(node) in UNIONS | CONTAINERS


def instance_of(run: Run, annotation: ast.expr | None, scope: Scope) -> Value:
    if annotation is not None and _may_name_a_class(annotation):
        with run.apart(scope, typing=True):
            return _read(run, annotation, scope, 0)
    return UNKNOWN


@functools.lru_cache(maxsize=2**15)
def _may_name_a_class(annotation: ast.expr) -> bool:
    return any(
        isinstance(getattr(node, "value", None), str)
        or (isinstance(node, (ast.Name, ast.Attribute)) and last_name(node) not in UNTELLING)
        for node in nodes_in(annotation)
    )


def _read(run: Run, node: ast.expr, scope: Scope, depth: int) -> Value:
    def inner(part: ast.expr) -> Value:
        return _read(run, part, scope, depth + 1)

    if depth > MAX_DEPTH:
        return UNKNOWN
    if isinstance(node, ast.Constant):
        if not isinstance(node.value, str):
            return NONE if node.value is None else UNKNOWN
        try:
            quoted = parse_statement(f"({node.value}\n)")
        except (SyntaxError, ValueError):
            return UNKNOWN
        return inner(quoted.value) if isinstance(quoted, ast.Expr) else UNKNOWN
    if isinstance(node, ast.BinOp):
        return _union([inner(node.left), inner(node.right)])
    name, parts = last_name(node), []
    if isinstance(node, ast.Subscript):
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        if not parts:
            return UNKNOWN
        if name in UNIONS:
            return _union([*map(inner, parts), *[NONE] * (name == "Optional")])
        if name in TRANSPARENT:
            return inner(parts[0])
        is_tuple = name in ("tuple", "Tuple")
        if name in CONTAINERS or (is_tuple and isinstance(parts[-1], ast.Constant)):
            return Items((inner(parts[0]),), closed=False)
        if is_tuple:
            return Items(tuple(map(inner, parts)))
        node = node.value
    if name == "Self" and scope.receiver:
        receiver = scope.receiver
        return Instance(receiver) if isinstance(receiver, Class) else receiver
    if not isinstance(node, (ast.Name, ast.Attribute)):
        return UNKNOWN
    found: list[Value] = []
    for atom in atoms(run.evaluate(node, scope)):
        if isinstance(atom, Class):
            found.append(one_of(atom, tuple(map(inner, parts))))
        elif isinstance(atom, Alias):
            found.append(_read(run, atom.node, atom.scope, depth + 1))
        else:
            found.append(atom if isinstance(atom, TypeVariable) else UNKNOWN)
    return either(found)


def one_of(cls: Class, type_arguments: tuple[Value, ...] = ()) -> Value:
    # A protocol names only a few of the members of whatever stands in for it.
    is_protocol = "Protocol" in map(last_name, cls.node.bases)
    return UNKNOWN if is_protocol else Instance(cls, type_arguments=type_arguments)


def _union(members: list[Value]) -> Value:
    """Return the union, or UNKNOWN if a member is, since nothing could then be decided."""
    return UNKNOWN if UNKNOWN in members else either(members)


def substituted(value: Value, known: dict[str, Value]) -> Value:
    """Put types in the place of type variables."""

    def substitute(atom: Value) -> Value:
        if isinstance(atom, TypeVariable):
            return known.get(atom.name, atom.default)
        if isinstance(atom, Items):
            return Items(tuple(substituted(i, known) for i in atom.items), atom.closed, atom.dated)
        if isinstance(atom, Instance) and atom.type_arguments:
            types = tuple(substituted(argument, known) for argument in atom.type_arguments)
            return Instance(atom.cls, type_arguments=types)
        return atom

    if not any(isinstance(atom, (TypeVariable, Items, Instance)) for atom in atoms(value)):
        return value
    return mapped(value, substitute)


def declared(run: Run, annotation: ast.expr | None, scope: Scope) -> Value:
    return substituted(instance_of(run, annotation, scope), {})


def refined(run: Run, value: Value, annotation: ast.expr | None, scope: Scope) -> Value:
    """Let an annotation speak for the part of a value that we could not follow."""
    if annotation is None or UNKNOWN not in atoms(value):
        return value
    return replacing_unknown(value, declared(run, annotation, scope))


def replacing_unknown(value: Value, hint: Value) -> Value:
    if not any(isinstance(atom, (Instance, Items)) for atom in atoms(hint)):
        return value
    return mapped(value, lambda atom: hint if atom == UNKNOWN else atom)
