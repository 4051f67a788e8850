"""Which names a module or class binds, as plain data that is cheap to keep and to load.

Parsing a release's modules would take most of a run. An outline holds each binding as a scrap of
source instead, and only the scraps that a client reaches are parsed, once for all releases.
"""

from __future__ import annotations

import ast
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

from vllm_compat.inputs.trees import parse_source

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
Keep = Callable[[ast.stmt], Any]


class Binding(TypedDict, total=False):
    code: Any  # A statement, or its source without any body.
    lines: list[int]
    conditional: bool
    typing_only: bool
    body: Outline


class Outline(TypedDict):
    names: dict[str, list[Binding]]  # Star imports are under "*".
    annotated: list[str]
    # Attributes that methods set on `self`: the method, and a statement that hints at the type.
    fields: dict[str, list[list[str]]]
    dynamic: bool  # It also binds names that cannot be listed.


@functools.lru_cache(maxsize=2**15)
def parse_statement(source: str) -> ast.stmt:
    return parse_source(source).body[0]


def statement_of(binding: Binding) -> ast.stmt:
    code = binding["code"]
    return parse_statement(code) if isinstance(code, str) else code


def nodes_in(root: ast.AST) -> list[ast.AST]:
    """Return the nodes as `ast.walk` does, without the contexts and at twice the speed."""
    nodes = [root]
    for node in nodes:
        for name in node._fields:
            child = getattr(node, name, None)
            if type(child) is list:
                nodes += [part for part in child if isinstance(part, ast.AST)]
            elif name != "ctx" and isinstance(child, ast.AST):
                nodes.append(child)
    return nodes


def head_nodes(statement: ast.stmt) -> list[ast.AST]:
    """Return the statement and its nodes, without the statements that it holds."""
    clauses = (ast.stmt, ast.ExceptHandler, ast.match_case)
    heads = (node for node in ast.iter_child_nodes(statement) if not isinstance(node, clauses))
    return [statement, *(node for head in heads for node in nodes_in(head))]


def last_name(node: ast.AST | None) -> str:
    """Return `c` for `a.b.c`, `a.b.c(...)` and `a.b.c[...]`."""
    if type(node) is ast.Name:
        return node.id
    if type(node) is ast.Attribute:
        return node.attr
    if type(node) is ast.Call:
        return last_name(node.func)
    return last_name(node.value) if type(node) is ast.Subscript else ""


def parameters_of(arguments: ast.arguments) -> list[ast.arg]:
    return [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]


def bound_names(statement: ast.stmt) -> list[str]:
    if isinstance(statement, (ast.Import, ast.ImportFrom)):
        return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
    if isinstance(statement, DEFINITIONS):
        return [statement.name]
    return [
        node.id
        for node in ast.iter_child_nodes(statement)
        if not isinstance(node, (ast.stmt, ast.ExceptHandler))
        for node in nodes_in(node)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    ]


def flattened(
    body: list[ast.stmt], conditional: bool = False, typing_only: bool = False
) -> Iterator[tuple[ast.stmt, bool, bool]]:
    """Yield every statement in the scope of `body`, and whether it is conditional or only for typing."""
    for statement in body:
        yield statement, conditional, typing_only
        if isinstance(statement, ast.If) and last_name(statement.test) == "TYPE_CHECKING":
            yield from flattened(statement.body, conditional, True)
            yield from flattened(statement.orelse, conditional, typing_only)
        elif not isinstance(statement, DEFINITIONS):
            clauses = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
            for holder in (statement, *clauses):
                for part in ("body", "orelse", "finalbody"):
                    yield from flattened(getattr(holder, part, []), True, typing_only)


def as_source(statement: ast.stmt) -> str:
    if hasattr(statement, "body"):
        if not isinstance(statement, DEFINITIONS):
            return "pass"
        statement = copy.copy(statement)
        statement.body = [ast.Pass()]
    return ast.unparse(statement)


def outline(body: list[ast.stmt], keep: Keep, is_class: bool = False) -> Outline:
    result = Outline(names={}, annotated=[], fields={}, dynamic=False)
    for statement, conditional, typing_only in flattened(body):
        for name in bound_names(statement):
            kept = statement
            if isinstance(statement, (ast.Import, ast.ImportFrom)):
                kept = copy.copy(statement)
                kept.names = [statement.names[bound_names(statement).index(name)]]
            binding = Binding(code=keep(kept))
            if conditional:
                binding["conditional"] = True
            if typing_only:
                binding["typing_only"] = True
            if isinstance(statement, ast.ClassDef):
                binding["body"] = outline(statement.body, keep, is_class=True)
            elif isinstance(statement, FunctionNode):
                binding["lines"] = [statement.lineno, statement.end_lineno or statement.lineno]
                _note_effects(statement, result, is_class)
            elif isinstance(statement, ast.AnnAssign) and not typing_only:
                result["annotated"].append(name)
            result["names"].setdefault(name, []).append(binding)
        if isinstance(statement, (ast.Expr, ast.Assign)) and not is_class:
            result["dynamic"] |= any(map(_is_namespace, nodes_in(statement)))
    return result


def _is_namespace(node: ast.AST) -> bool:
    """Return whether it writes to the module's own names."""
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        return last_name(node) in ("globals", "modules")
    if isinstance(node, ast.Attribute):
        return node.attr in ("update", "setdefault") and last_name(node.value) == "globals"
    is_setter = isinstance(node, ast.Call) and last_name(node) == "setattr"
    return last_name(node) == "exec" or (is_setter and "modules[" in ast.unparse(node))


def _note_effects(function: FunctionNode, result: Outline, is_method: bool) -> None:
    if not is_method:
        for statement, _, _ in flattened(function.body):
            for name in statement.names if isinstance(statement, ast.Global) else ():
                result["names"].setdefault(name, []).append(Binding(code="pass", conditional=True))
        return
    parameters = parameters_of(function.args)
    receivers = {"self", *(parameter.arg for parameter in parameters[:1])}
    declared = {parameter.arg: parameter.annotation for parameter in parameters}
    hints: dict[ast.AST, str] = {}
    for node in nodes_in(function):
        if isinstance(node, ast.AnnAssign):
            hints[node.target] = f"_: {ast.unparse(node.annotation)}"
        elif isinstance(node, ast.Assign):
            hints.update(dict.fromkeys(node.targets, _hint(node.value, declared)))
        elif isinstance(node, ast.Attribute) and last_name(node.value) in receivers:
            if isinstance(node.ctx, ast.Store):
                setters = result["fields"].setdefault(node.attr, [])
                setters.append([function.name, hints.get(node, "pass")])
        elif isinstance(node, ast.Call) and _sets_attribute(node, receivers):
            key = node.args[1] if len(node.args) == 3 else None
            if isinstance(key, ast.Constant):
                result["fields"].setdefault(str(key.value), []).append([function.name, "pass"])
            else:
                result["dynamic"] = True


def _sets_attribute(call: ast.Call, receivers: set[str]) -> bool:
    if last_name(call) in ("setattr", "__setattr__"):
        return bool(call.args) and last_name(call.args[0]) in receivers
    holder = getattr(call.func, "value", None)
    return last_name(call) == "update" and last_name(holder) == "__dict__"


def _hint(value: ast.expr, declared: dict[str, ast.expr | None]) -> str:
    if isinstance(value, ast.Name) and (annotation := declared.get(value.id)):
        return f"_: {ast.unparse(annotation)}"
    if isinstance(value, ast.Constant) and value.value is None:
        return "_ = None"
    root = value.func if isinstance(value, ast.Call) else value
    shown = root
    while isinstance(root, ast.Attribute):
        root = root.value
    if not isinstance(root, ast.Name):
        return "pass"
    if isinstance(value, ast.Call):
        return "pass" if root.id in declared else f"_ = ({ast.unparse(shown)})(*_, **_)"
    if annotation := declared.get(root.id):
        path = ast.unparse(value).partition(".")[2]
        return f"_.{path}: {ast.unparse(annotation)}"
    return "pass"
