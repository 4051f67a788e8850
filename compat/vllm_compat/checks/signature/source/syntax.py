"""Parse a client's module, also where the running Python cannot.

tree-sitter reads the syntax of every Python, at any depth. What this one refuses is written in an older
way, on the same lines.
"""

import ast
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from vllm_compat.inputs.trees import parse_source
from ..domain import outlines

if TYPE_CHECKING:
    from tree_sitter import Node

UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError)
# Each `elif` lies inside the one before it, for Python's parser and for our analysis.
MAX_CHAIN = 40
LAZY_IMPORT = re.compile(r"(?m)^([ \t]*)lazy[ \t]+(?=import |from )")
Edit = tuple[int, int, bytes]


def parse(text: str) -> tuple[ast.Module, str]:
    """Return the tree, and a text that this Python parses."""
    if text.count("elif") > MAX_CHAIN and _has_long_chain(text):
        return _rewritten(text)
    try:
        return parse_source(text), text
    except UNPARSABLE:
        return _rewritten(text)


def _has_long_chain(text: str) -> bool:
    lengths: dict[str, int] = {}
    for indent, keyword in re.findall(r"(?m)^([ \t]*)(if|elif)\b", text):
        lengths[indent] = lengths.get(indent, 0) + 1 if keyword == "elif" else 0
        if lengths[indent] > MAX_CHAIN:
            return True
    return False


def _rewritten(text: str) -> tuple[ast.Module, str]:
    import tree_sitter
    import tree_sitter_python

    source = LAZY_IMPORT.sub(r"\1", text).encode()
    parser = tree_sitter.Parser(tree_sitter.Language(tree_sitter_python.language()))
    cuts: set[int] = set()
    text = _older(parser.parse(source).root_node, source, cuts, whole=True).decode()
    tree = parse_source(text)
    for node in outlines.nodes_in(tree) if cuts else ():
        for part in ("body", "orelse", "finalbody"):
            if isinstance(body := getattr(node, part, None), list):
                body[:] = _joined(body, cuts)
    return tree, text


def _older(root: "Node", source: bytes, cuts: set[int], whole: bool = False) -> bytes:
    """Return the source in older syntax, and add to `cuts` each line whose `elif` became an `if`."""
    at, end = (0, len(source)) if whole else root.byte_range
    edits, pending, parts = list[Edit](), [root], []
    while pending:
        node = pending.pop()
        if (text := _in_place_of(node, source, cuts)) is not None:
            missing = source.count(b"\n", *node.byte_range) - text.count(b"\n")
            edits.append((*node.byte_range, text + b"\\\n" * missing + b" " * bool(missing)))
        else:
            edits += _edits_within(node, cuts)
            pending += node.named_children
    for start, stop, text in sorted(edits):
        parts += [source[at:start], text]
        at = stop
    return b"".join([*parts, source[at:end]])


def _in_place_of(node: "Node", source: bytes, cuts: set[int]) -> bytes | None:
    if node.type == "type_alias_statement":  # Its value is not evaluated until it is asked for.
        name = re.match(rb"type\s+([^\s\[=]+)\s*[\[=]", node.text or b"")
        return name and name[1] + b" = (" + b"\n" * source.count(b"\n", *node.byte_range) + b"...)"
    if node.type == "type_parameter" and node.parent and node.parent.type.endswith("definition"):
        return b""
    if node.type not in ("string", "concatenated_string") or not (fields := list(_fields(node))):
        return None
    text, row = b'"".format(', node.start_point.row
    for field in fields:
        text += b"\n" * (field.start_point.row - row) + b"(" + _older(field, source, cuts) + b"),"
        row = field.end_point.row
    return text + b"\n" * (node.end_point.row - row) + b")"


def _fields(node: "Node") -> Iterator["Node"]:
    """Yield the expressions in an f-string or a template string."""
    for child in node.named_children:
        if child.type == "string":
            yield from _fields(child)
        elif child.type == "interpolation" and (field := child.child_by_field_name("expression")):
            yield field


def _edits_within(node: "Node", cuts: set[int]) -> Iterator[Edit]:
    if node.type == "if_statement":
        clauses = [child for child in node.named_children if child.type == "elif_clause"]
        for clause in clauses[MAX_CHAIN::MAX_CHAIN]:
            cuts.add(clause.start_point.row + 1)
            yield clause.start_byte, clause.start_byte + len("elif"), b"if"
    elif node.type == "except_clause":
        marks = {child.type: child for child in node.children}
        if "*" in marks:
            yield *marks["*"].byte_range, b" "
        if "," in marks and ":" in marks:
            first, last = node.named_children[0].start_byte, marks[":"].start_byte
            yield from ((first, first, b"("), (last, last, b")"))


def _joined(body: list[ast.stmt], cuts: set[int]) -> list[ast.stmt]:
    """Run the rest of a chain that was cut only if no earlier branch was taken."""
    joined: list[ast.stmt] = []
    for before, node in zip([None, *body], body, strict=False):
        if not (isinstance(node, ast.If) and node.lineno in cuts and isinstance(before, ast.If)):
            joined.append(node)
            continue
        flag = f"none_taken_before_{node.lineno}"
        code = f"{flag} = False\n{flag} = True\nif {flag}: pass"
        added = parse_source(code).body
        unset, set_, rest = (ast.increment_lineno(s, node.lineno - s.lineno) for s in added)
        while before.orelse and isinstance(before.orelse[0], ast.If):
            before = before.orelse[0]
        before.orelse = [set_]
        vars(rest)["body"] = [node]
        joined[-1:] = [unset, joined[-1], rest]
    return joined
