"""The tool and reasoning parsers that each release has, read without installing it."""

import ast
import functools
import re
from collections.abc import Iterator

from vllm_compat.core.errors import HarnessError, nearest, suggesting
from vllm_compat.runtime.environments.environment import Request
from vllm_compat.runtime.index import selection
from .history import read_each, releases_with
from .trees import parse_source, release_tree

AUTO, NONE = "auto", "none"
FOLDERS = {
    "tool": re.compile(r"vllm/(.+/)?tool_parsers/\w+\.py"),
    "reasoning": re.compile(r"vllm/(reasoning|.+/reasoning_parsers)/\w+\.py"),
}
# Before there was a registry, the flag listed its choices.
FLAGS = {"tool": "--tool-call-parser", "reasoning": "--reasoning-parser"}
FLAG_FILE = "vllm/entrypoints/openai/cli_args.py"


def find_parser(kind: str, text: str, environments: list[Request]) -> str:
    """Return the parser's name. One that no release has is refused before anything is installed."""
    if text.lower() in (AUTO, NONE):
        return text.lower()
    if any(request.python for request in environments):
        return text  # That build may have parsers of its own.
    try:
        known = {name for request in environments for name in names_in(kind, request.vllm)}
        if text not in known:
            known |= names_in(kind, selection.select("vllm", ["latest"])[0])
        if text not in known:
            known = known.union(*_by_series(kind).values())
    except HarnessError:
        return text  # Without an index, each environment answers for itself.
    if text in known or not known:
        return text
    problem = f"No vLLM release has a {kind} parser {text!r}"
    hint = "" if nearest(text, known) else f"; {AUTO!r} finds one that fits"
    raise suggesting(problem + hint, text, known)


def first_release(kind: str, name: str) -> str | None:
    return releases_with(name, functools.partial(has, kind)).first_after(None)


def has(kind: str, version: str, name: str) -> bool:
    return name in names_in(kind, version)


def series_having(kind: str, name: str) -> int:
    """Return how many series of releases have the parser."""
    return sum(name in names for names in _by_series(kind).values())


@functools.cache
def names_in(kind: str, version: str) -> frozenset[str]:
    tree = release_tree(version)
    paths = sorted(path for path in tree.names if FOLDERS[kind].fullmatch(path))
    # A table in the package's own file spares reading every parser.
    tables = [path for path in paths if path.endswith("/__init__.py")]
    for group in (tables, paths, [FLAG_FILE] if paths and kind == "tool" else []):
        if names := frozenset(n for path in group for n in _registered(tree.read(path))):
            return names
    return frozenset()


@functools.cache
def _by_series(kind: str) -> dict[str, frozenset[str]]:
    return read_each(selection.select("vllm", ["minors"]), functools.partial(names_in, kind))


def _registered(source: bytes) -> Iterator[str]:
    places: list[ast.AST] = []
    for node in ast.walk(parse_source(source)):
        match node:
            case ast.Call(func=ast.Attribute(attr="register_module"), args=[names, *_]):
                places.append(names)
            case ast.Call(args=[ast.Constant(value=flag)]) if flag == FLAGS["tool"]:
                places += [word.value for word in node.keywords if word.arg == "choices"]
            case ast.Dict() if all(isinstance(value, ast.Tuple) for value in node.values):
                places += filter(None, node.keys)
    for node in (inner for place in places for inner in ast.walk(place)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
