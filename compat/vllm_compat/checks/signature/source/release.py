"""One release's modules, read only as far as a client reaches into them."""

import ast
import functools
import hashlib
from pathlib import Path

from vllm_compat.core import cache
from vllm_compat.core.files import decode
from vllm_compat.inputs.trees import SourceTree
from ..domain import outlines
from ..domain.definitions import Function, Module
from ..domain.outlines import FunctionNode, Outline
from ..reuse.memory import Stale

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
        self.visited: set[str] = set()
        self.unparsed: set[str] = set()  # The visited files that this Python cannot parse.
        self._modules: dict[str, Module | None] = {}
        self._lines: dict[str, list[str]] = {}
        self._outlines: dict[str, Outline] = {}

    def module(self, name: str) -> Module | None:
        if name not in self._modules:
            self._modules[name] = self._find(name)
        return self._modules[name]

    def _find(self, name: str) -> Module | None:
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
        if module.path not in self._outlines:
            if module.path not in self.tree.names:
                raise Stale
            self.visited.add(module.path)
            self._outlines[module.path] = self._load(module.path)
        return self._outlines[module.path]

    def _load(self, path: str) -> Outline:
        key = f"outline-{_format()}-{self.tree.content_key(path)}"
        found: Outline | None = _kept.get(key) or cache.load("sources", key)
        if found is None:
            try:
                body = outlines.parse(self.tree.read(path)).body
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

    def lines(self, module: Module) -> list[str]:
        if module.path not in self._lines:
            is_source = module.path.endswith(".py")
            text = decode(self.tree.read(module.path), "replace") if is_source else ""
            self._lines[module.path] = text.split("\n")
        return self._lines[module.path]

    def source(self, function: Function) -> str:
        if not function.lines:
            raise Stale
        first, last = function.lines
        return "\n".join(self.lines(function.module)[first - 1 : last])

    def whole(self, function: Function) -> FunctionNode:
        """Return the function with its body."""
        if not function.dated:
            return function.node
        source = self.source(function)
        node = outlines.parse_statement(f"if 1:\n{source}" if source[0].isspace() else source)
        node = node.body[0] if isinstance(node, ast.If) else node
        assert isinstance(node, FunctionNode)
        return node
