"""One release's modules, read only as far as a client reaches into them."""

import ast
import functools
import hashlib
from pathlib import Path

from vllm_compat.core import cache
from vllm_compat.core.files import decode
from vllm_compat.inputs.trees import SourceTree, parse_source
from ..domain import outlines
from ..domain.definitions import Function, Module
from ..domain.outlines import FunctionNode, Outline
from ..reuse.memory import Stale, memoized

OPAQUE = Outline(names={}, annotated=[], fields={}, dynamic=True)
EMPTY = Outline(names={}, annotated=[], fields={}, dynamic=False)
MAX_KEPT_OUTLINES = 1500
_kept: dict[str, Outline] = {}


@functools.cache
def _format() -> str:
    return hashlib.sha256(Path(outlines.__file__).read_bytes()).hexdigest()[:8]


class Release:
    def __init__(self, version: str, tree: SourceTree) -> None:
        self.version, self.tree = version, tree
        self.unparsed: set[str] = set()  # The files, of those read, that this Python cannot parse.

    @memoized
    def module(self, name: str) -> Module | None:
        stem, names = name.replace(".", "/"), self.tree.names
        for path in (f"{stem}/__init__.py", f"{stem}.py"):
            if path in names:
                return Module(name, path, dated=True)
        below = [path for path in names if stem in path]
        if any(path.startswith(f"{stem}/") for path in below):
            return Module(name, "", dated=True)
        compiled = (p for p in below if p.startswith(f"{stem}.") and p.endswith(".so"))
        return next((Module(name, path, dated=True) for path in compiled), None)

    def outline(self, module: Module) -> Outline:
        if not module.path.endswith(".py"):
            return OPAQUE if module.path else EMPTY
        return self._load(module.path)

    @memoized
    def _load(self, path: str) -> Outline:
        if path not in self.tree.names:
            raise Stale
        key = f"outline-{_format()}-{self.tree.content_key(path)}"
        found: Outline | None = _kept.get(key) or cache.load("sources", key)
        if found is None:
            try:
                body = parse_source(self.tree.read(path)).body
            except (SyntaxError, ValueError):
                # Not stored: a newer Python may share this cache, and may parse the file.
                self.unparsed.add(path)
                return OPAQUE
            found = outlines.outline(body, outlines.as_source)
            cache.store("sources", key, found)
        if len(_kept) >= MAX_KEPT_OUTLINES:
            _kept.clear()
        _kept[key] = found
        return found

    @memoized
    def lines(self, module: Module) -> list[str]:
        is_source = module.path.endswith(".py")
        text = decode(self.tree.read(module.path), "replace") if is_source else ""
        return text.split("\n")

    def source(self, function: Function) -> str:
        if not function.lines:
            raise Stale
        first, last = function.lines
        return "\n".join(self.lines(function.module)[first - 1 : last])

    def whole(self, function: Function) -> FunctionNode:
        """Return one of the release's functions with its body."""
        source = self.source(function)
        node = outlines.parse_statement(f"if 1:\n{source}" if source[0].isspace() else source)
        node = node.body[0] if isinstance(node, ast.If) else node
        assert isinstance(node, FunctionNode)
        return node
