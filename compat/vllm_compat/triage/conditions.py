"""Decide whether known values meet a condition in a release's source. No code of it is run."""

import ast
import contextlib
import operator
from collections.abc import Callable, Mapping
from typing import Any

from vllm_compat.checks.signature.domain.outlines import last_name
from . import sources

OPERATORS: dict[type, Callable[[Any, Any], object]] = {
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge, ast.In: lambda one, many: one in many,
    ast.NotIn: lambda one, many: one not in many,
}  # fmt: skip


def holds(condition: str, facts: Mapping[str, object]) -> bool | None:
    """Return None where the facts, which are by code or by last name, do not decide it."""
    tree = sources.syntax(condition)
    node = tree.body[0] if tree and tree.body else None
    return _truth(node.value, facts) if isinstance(node, ast.Expr) else None


def _truth(node: ast.expr, facts: Mapping[str, object]) -> bool | None:
    if isinstance(node, ast.BoolOp):
        parts, deciding = [_truth(one, facts) for one in node.values], isinstance(node.op, ast.Or)
        return deciding if deciding in parts else None if None in parts else not deciding
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return None if (inner := _truth(node.operand, facts)) is None else not inner
    with contextlib.suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
        return bool(_value(node, facts))
    return None


def _value(node: ast.expr, facts: Mapping[str, Any]) -> Any:
    match node:
        case _ if (code := ast.unparse(node)) in facts:
            return facts[code]
        case ast.Attribute(value=ast.Name(id="torch"), attr=dtype):
            return dtype
        case ast.Name() | ast.Attribute():
            return facts[last_name(node)]
        case ast.BinOp(left=left, op=ast.Mod(), right=right):
            return int(_value(left, facts)) % int(_value(right, facts))
        case ast.Compare(left=left, ops=[kind], comparators=[right]):
            return OPERATORS[type(kind)](_value(left, facts), _value(right, facts))
    return ast.literal_eval(node)


def constants(source: str) -> dict[str, Any]:
    """Return the literals that a module names at its top."""
    module, found = sources.syntax(source), {}
    for node in module.body if module else ():
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            with contextlib.suppress(ValueError, TypeError):
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                found[ast.unparse(target)] = ast.literal_eval(node.value)
    return found
