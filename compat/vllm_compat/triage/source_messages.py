"""The messages that a source file can give, each with the condition that leads to it."""

import ast
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from vllm_compat.core import cache
from . import sources

FIELD = re.compile(r"%[-#0 +]?\d*(?:\.\d+)?[sdrf]|\{[\w.!:]*\}")
LEAST_WORDS = 3
MAX_CODE = 400
WARNING = re.compile(r"(?i)warn|info|debug")


@dataclass(frozen=True)
class Statement:
    pieces: list[str]  # Its fixed text, with a placeholder between each two.
    fields: list[str]  # The code in each placeholder.
    line: int
    function: str
    conditions: list[str]  # All true when it is given, outermost first. A handler starts anew.
    is_warning: bool


def in_file(project: str, release: str, path: str) -> list[Statement]:
    content = sources.tree(project, release).content_key(path)
    key = f"statements-{content}-{cache.harness_digest()[:8]}"
    if (kept := cache.load("sources", key)) is None:
        tree = sources.syntax(sources.text(project, release, path))
        kept = list(map(asdict, _within(tree, "", [], False) if tree else ()))
        cache.store("sources", key, kept)
    return [Statement(**fields) for fields in kept]


def _within(
    node: ast.AST, function: str, conditions: list[str], is_warning: bool
) -> Iterator[Statement]:
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return  # A docstring.
    if isinstance(node, ast.Compare):
        return  # It looks for somebody else's message.
    if isinstance(node, ast.expr) and (parts := _parts(node)):
        pieces, fields = [""], list[str]()
        for text, code in parts:
            if code is None:
                pieces[-1] += text
            else:
                pieces, fields = [*pieces, ""], [*fields, code]
        if len(re.findall(r"\w+", " ".join(pieces))) >= LEAST_WORDS:
            yield Statement(pieces, fields, node.lineno, function, conditions, is_warning)
        return
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        function, conditions = node.name, []
    elif isinstance(node, ast.ExceptHandler):
        conditions = []
    elif isinstance(node, ast.Assert):
        conditions = [*conditions, negated(node.test)]
    elif isinstance(node, ast.Call):
        is_warning = bool(WARNING.search(getattr(node.func, "attr", "")))
        first = node.args[0] if node.args[1:] else None
        if isinstance(first, ast.Constant) and "%" in str(first.value):
            formatted = ast.BinOp(first, ast.Mod(), ast.Tuple(node.args[1:]))
            yield from _within(ast.copy_location(formatted, node), function, conditions, is_warning)
            return
    for child in ast.iter_child_nodes(node):
        inner = conditions
        if isinstance(node, ast.If) and child is not node.test:
            inner = [*conditions, _code(node.test) if child in node.body else negated(node.test)]
        yield from _within(child, function, inner, is_warning)
        # What follows an early return is reached only without it.
        if (
            isinstance(child, ast.If)
            and isinstance(child.body[-1], ast.Return)
            and not child.orelse
        ):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                conditions = [*conditions, negated(child.test)]


def _parts(node: ast.expr) -> list[tuple[str, str | None]]:
    """Return a string's texts and the code of its placeholders, or nothing if it is no string."""
    match node:
        case ast.Constant(value=str(text)):
            return [(text, None)]
        case ast.JoinedStr(values=values):
            return [part for value in values for part in _parts(value)]
        case ast.FormattedValue(value=value):
            return [("", _code(value))]
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            first, second = _parts(left), _parts(right)
            sides = (first or [("", _code(left))]) + (second or [("", _code(right))])
            return sides if first or second else []
        case ast.BinOp(left=ast.Constant(value=str(text)), op=ast.Mod(), right=right):
            return _filled(text, right.elts if isinstance(right, ast.Tuple) else [right])
        case ast.Call(func=ast.Attribute(value=ast.Constant(value=str(text)), attr="format")):
            return _filled(text, [*node.args, *(keyword.value for keyword in node.keywords)])
    return []


def _filled(text: str, values: list[ast.expr]) -> list[tuple[str, str | None]]:
    first, *rest = FIELD.split(text)
    codes = [*map(_code, values), *[""] * len(rest)]
    pairs = zip(codes, rest, strict=False)
    return [(first, None), *(part for code, piece in pairs for part in (("", code), (piece, None)))]


def negated(test: ast.expr) -> str:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _code(test.operand)
    opposites: dict[type, type[ast.cmpop]] = {
        ast.Eq: ast.NotEq, ast.In: ast.NotIn, ast.Is: ast.IsNot, ast.Lt: ast.GtE, ast.Gt: ast.LtE,
    }  # fmt: skip
    opposites |= {other: one for one, other in opposites.items()}
    if isinstance(test, ast.Compare) and len(test.ops) == 1:
        return _code(ast.Compare(test.left, [opposites[type(test.ops[0])]()], test.comparators))
    return _code(ast.UnaryOp(ast.Not(), test))


def _code(node: ast.expr) -> str:
    return ast.unparse(node)[:MAX_CODE]
