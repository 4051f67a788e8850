"""Find the modules that get at vLLM by way of the client's other modules.

A name carries vLLM if it is imported from there, or if its definition hands out what a carrier gives.
This only chooses what is analysed.
"""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ..domain import outlines
from ..domain.definitions import Module
from ..domain.outlines import DEFINITIONS, head_nodes, nodes_in
from ..reuse.memory import memoized
from .flows import Flow

if TYPE_CHECKING:
    from .project import Project

IMPORTS = (ast.Import, ast.ImportFrom)
# In place of the names that a star import takes from vLLM.
ANY = "*"


def is_vllm(module: str) -> bool:
    return module.partition(".")[0] == "vllm"


def imports_vllm(node: ast.AST) -> bool:
    if isinstance(node, ast.Import):
        return any(is_vllm(alias.name) for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        return not node.level and is_vllm(node.module or "")
    return any(map(is_vllm, _imported_by_call(node)))


def _imported_by_call(node: ast.AST) -> list[str]:
    if type(node) is ast.Call and re.search("(?i)import|lazy", outlines.last_name(node)):
        return [str(argument.value) for argument in node.args if isinstance(argument, ast.Constant)]
    return []


class Carriers:
    def __init__(self, sources: Project, importers: Iterable[Module]) -> None:
        self._sources = sources
        self.names: dict[Module, set[str]] = {}
        # The first and last line of each statement or method that uses one.
        self.spans: dict[Module, set[tuple[int, int]]] = {}
        pending = dict.fromkeys(sorted(importers, key=lambda module: module.path))
        while pending:
            del pending[module := next(iter(pending))]
            known = set(self.names.get(module, ()))
            self._spread_within(module)
            if new := self.names.get(module, set()) - known:
                takers = (other for other in sources.modules if self._may_take(other, module, new))
                pending |= dict.fromkeys(takers)

    def may_reach(self, module: Module) -> bool:
        """Return whether a module that does not parse may reach vLLM, by its text alone."""
        return any(self._may_take(module, *pair) for pair in self.names.items())

    def _may_take(self, module: Module, source: Module, names: set[str]) -> bool:
        text, stem = self._sources.text(module), source.name.rpartition(".")[2]
        is_below = source.path.endswith("__init__.py") and module.path.startswith(source.path[:-11])
        if module == source or not (is_below or stem in text):
            return False
        word = re.escape(stem)
        importing = rf"(?m)^[ \t]*(?:from|import) [\w., ]*\b{word}\b|import \([^)]*\b{word}\b|[.'\"]{word}[.'\"]"
        is_named = ANY in names or "import *" in text or any(name in text for name in names)
        return is_named and bool(
            re.search(importing, text) or (is_below and re.search(r"from \.+ ", text))
        )

    def _spread_within(self, module: Module) -> None:
        parts = self._parts_of(module)
        all_nodes = itertools.chain.from_iterable(parts.values())
        imports = (node for node in all_nodes if type(node) in IMPORTS or _imported_by_call(node))
        taken = {node: set(self._taken(node, module)) for node in imports}
        reachable = {name for node in taken for name in self._behind(node, module)}
        if not (reachable or any(taken.values())):
            return
        flow, spans = Flow(set(), reachable, lambda node: taken.get(node) or set()), set()
        outside = [
            n for node, nodes in parts.items() if not isinstance(node, DEFINITIONS) for n in nodes
        ]
        known = None
        while known != (flow := flow.spread(outside)).names:
            known = set(flow.names)
            for node, nodes in parts.items():
                if not flow.is_used_in(nodes):
                    continue
                inner = flow.spread(nodes)
                spans |= _spans_in(node, inner)
                if isinstance(node, DEFINITIONS) and inner.leaks(node, nodes):
                    flow.names.add(node.name)
                declared = (name for n in nodes if type(n) is ast.Global for name in n.names)
                flow.names |= inner.names & {*declared}
        if spans:
            self.names[module], self.spans[module] = flow.names, spans

    def _taken(self, node: ast.AST, module: Module) -> Iterator[str]:
        """Yield the names under which an import binds what carries vLLM."""
        if not isinstance(node, ast.Import | ast.ImportFrom):
            yield from ["vllm"] * imports_vllm(node)
        elif imports_vllm(node):
            yield from outlines.bound_names(node)
        elif isinstance(node, ast.ImportFrom):
            source = self._sources.module(module.absolute(node.level, node.module), module)
            theirs = self.names.get(source, set()) if source else set()
            for alias in node.names:
                if alias.name == ANY:
                    yield from theirs
                elif theirs & {alias.name, ANY}:
                    yield alias.asname or alias.name

    def _behind(self, node: ast.AST, module: Module) -> Iterator[str]:
        """Yield the names that can be reached as attributes of what an import binds."""
        paths = _imported_by_call(node)
        if isinstance(node, ast.Import):
            paths = [
                alias.name if alias.asname else alias.name.partition(".")[0] for alias in node.names
            ]
        elif isinstance(node, ast.ImportFrom):
            start = module.absolute(node.level, node.module)
            paths = [f"{start}.{alias.name}".lstrip(".") for alias in node.names]
        for target in filter(None, (self._sources.module(path, module) for path in paths)):
            for holder, names in self.names.items():
                yield from names if f"{holder.name}.".startswith(f"{target.name}.") else ()

    @memoized
    def _parts_of(self, module: Module) -> dict[ast.stmt, list[ast.AST]]:
        """Return each statement that runs in the module's scope, with its nodes."""
        tree = self._sources.syntax(module)
        return {
            node: nodes_in(node) if isinstance(node, DEFINITIONS) else head_nodes(node)
            for node, _, _ in outlines.flattened(tree.body if tree else [])
        }


def _spans_in(node: ast.stmt, inner: Flow) -> set[tuple[int, int]]:
    parts = [node]
    if isinstance(node, ast.ClassDef) and not any(map(inner.carries, node.bases)):
        parts = [part for part in node.body if inner.is_used_in(nodes_in(part))]
    return {(part.lineno, part.end_lineno or 0) for part in parts}
