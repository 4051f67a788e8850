"""Whether a definition may hand a part of vLLM out, or hand its caller's keywords on to one.

It follows names, in no order, and errs on the side of yes.
"""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..domain import outlines
from ..domain.outlines import FunctionNode

# Through these, a value is that of its parts.
TRANSPARENT = (
    ast.Attribute, ast.Subscript, ast.Starred, ast.Await, ast.NamedExpr, ast.IfExp, ast.BoolOp,
    ast.BinOp, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.ListComp, ast.DictComp, ast.GeneratorExp,
    ast.comprehension, ast.Lambda,
)  # fmt: skip


@dataclass
class Flow:
    names: set[str]  # Those that carry vLLM. One of `self` has a leading dot.
    attributes: set[str]  # Those that do as attributes of a module.
    takes: Callable[[ast.AST], set[str]]  # The carrying names that an import binds.

    def carries(self, value: ast.AST | None) -> bool:
        pending = [value]
        for node in pending:
            if type(node) is ast.Name and (node.id in self.names or "*" in self.names):
                return True
            if type(node) is ast.Attribute:
                if node.attr in self.attributes or _name_of(node) in self.names:
                    return True
            if type(node) is ast.Call:
                if self.takes(node):
                    return True
                # A class may be wrapped, as by `partial`.
                pending += [node.func, *filter(_is_class_like, node.args)]
            elif isinstance(node, TRANSPARENT):
                pending += ast.iter_child_nodes(node)
        return False

    def is_used_in(self, nodes: list[ast.AST]) -> bool:
        kinds = (ast.Name, ast.Attribute, ast.Import, ast.ImportFrom, ast.Call)
        return any(
            self.carries(n) if type(n) in kinds[:2] else self.takes(n)
            for n in nodes
            if type(n) in kinds
        )

    def spread(self, nodes: list[ast.AST]) -> "Flow":
        """Return the flow inside a function or class that has these nodes."""
        inner = Flow(set(self.names), self.attributes, self.takes)
        for node in nodes:
            if type(node) in (ast.Import, ast.ImportFrom):
                inner.names |= self.takes(node)
        pending = [pair for node in nodes for pair in _bindings(node)]
        while found := {name for name, value in pending if inner.carries(value)}:
            inner.names |= found
            pending = [pair for pair in pending if pair[0] not in found]
        return inner

    def leaks(self, definition: ast.ClassDef | FunctionNode, nodes: list[ast.AST]) -> bool:
        """Return whether something of vLLM gets out of the definition. `self` is the flow inside it."""
        if isinstance(definition, ast.ClassDef):
            if any(map(self.carries, definition.bases)) or any(n[:1] == "." for n in self.names):
                return True
        for node in nodes:
            if type(node) in (ast.Return, ast.Yield, ast.YieldFrom):
                if self.carries(vars(node)["value"]):
                    return True
            elif type(node) is ast.Call and any(word.arg is None for word in node.keywords):
                if self.carries(node.func):
                    return True
            elif isinstance(node, FunctionNode) and self.carries(node.returns):
                return True
        return False


def _name_of(node: ast.AST | None) -> str | None:
    """Return a variable's name, or that of an attribute of `self` with a leading dot."""
    if isinstance(node, ast.Attribute):
        return f".{node.attr}" if outlines.last_name(node.value) in ("self", "cls") else None
    return getattr(node, "id", None)


def _is_class_like(node: ast.expr) -> bool:
    return type(node) in (ast.Name, ast.Attribute) and outlines.last_name(node)[:1].isupper()


def _bindings(node: ast.AST) -> Iterator[tuple[str, ast.AST | None]]:
    targets: list[ast.AST | None] = []
    values: list[ast.AST | None] = []
    if isinstance(node, ast.Assign):
        targets, values = [*node.targets], [node.value]
    elif isinstance(node, ast.AnnAssign):
        targets, values = [node.target], [node.value, node.annotation]
    elif isinstance(node, ast.NamedExpr | ast.For | ast.AsyncFor):
        targets, values = [node.target], [vars(node).get("iter") or vars(node)["value"]]
    elif isinstance(node, ast.withitem):
        targets, values = [node.optional_vars], [node.context_expr]
    elif isinstance(node, ast.arg) and node.annotation:
        yield node.arg, node.annotation
    for target in targets:
        if isinstance(target, ast.Tuple | ast.List):
            targets += target.elts
        elif isinstance(target, ast.Subscript):  # It may fill a registry: `ENGINES["a"] = LLM`.
            targets.append(target.value)
        elif name := _name_of(target):
            yield from ((name, value) for value in values)
