"""The client's modules, and what can be learnt of them without looking at any release."""

import ast
import functools
import posixpath
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from vllm_compat.core.files import decode
from vllm_compat.inputs.trees import SourceTree
from ..domain import outlines
from ..domain.definitions import Class, Function, Module
from ..domain.outlines import DEFINITIONS, FunctionNode, last_name
from ..reuse.memory import Identities, memoized
from . import notebooks, syntax
from .carriers import Carriers, imports_vllm, is_vllm

MENTION = re.compile("vllm", re.IGNORECASE)
METHOD_CALL = re.compile(r"\.(\w+)\(")


def module_name(path: str) -> str:
    if not path.endswith(".py"):  # A notebook or a script, which nothing can import.
        return ".".join([*path.split("/")[:-1], "__main__"])
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _uses_vllm(node: ast.AST) -> bool:
    """Return whether the node uses vLLM, as opposed to speaking of it in a text."""
    if isinstance(node, ast.Call):
        return any(
            is_vllm(a.value)
            for a in node.args
            if isinstance(a, ast.Constant) and isinstance(a.value, str)
        )
    names = (getattr(node, part, None) for part in ("id", "attr", "name", "module"))
    return any(name and MENTION.search(name) for name in names)


@dataclass(frozen=True)
class Reference:
    node: ast.AST
    module: Module
    owner: ast.AST  # The function or module in which it runs.


class Project:
    def __init__(self, tree: SourceTree) -> None:
        self.tree = tree
        self.unreadable: dict[str, str] = {}
        # Results that may hold for other releases too.
        self.shared: dict[Hashable, Any] = {}
        self.identities = Identities()
        paths = sorted(path for path in tree.names if not path.endswith((".pyi", ".so")))
        self.modules = [Module(module_name(path), path, dated=False) for path in paths]
        self.notebooks: dict[str, notebooks.Notebook] = {}
        self._by_path = {module.path: module for module in self.modules}
        self._by_name = {m.name: m for m in self.modules if m.path.endswith(".py")}
        self._folders = {
            "/".join(path.split("/")[:depth])
            for path in self._by_path
            for depth in range(1, path.count("/") + 1)
        }
        self._trees: dict[Module, ast.Module | None] = {}
        self._near: set[Module] = set()
        self._interest: dict[ast.AST, bool] = {}
        self._parsed: dict[str, str] = {}
        self.parents: dict[ast.AST, ast.AST] = {}
        self.handed_to: dict[ast.AST, str] = {}  # By argument, the name of what is called.

    def module(self, name: str, importer: Module) -> Module | None:
        """Look where Python might: at the root, under `src`, and above the importer's package."""
        return self._find(name, posixpath.dirname(importer.path))

    @memoized
    def _find(self, name: str, folder: str) -> Module | None:
        roots = ["", "src", "python", "lib"]
        while folder:
            roots += [] if f"{folder}/__init__.py" in self._by_path else [folder]
            folder = posixpath.dirname(folder)
        stems = [posixpath.join(root, name.replace(".", "/")) for root in roots]
        for stem in stems:
            if found := self._by_name.get(stem.replace("/", ".")):
                return found
        folders = (stem.replace("/", ".") for stem in stems if stem in self._folders)
        return next((Module(dotted, "", dated=False) for dotted in folders), None)

    @memoized
    def text(self, module: Module) -> str:
        try:
            return self._read(module.path) if module.path else ""
        except (OSError, SyntaxError, LookupError, ValueError, RecursionError) as error:
            self.unreadable[module.path] = f"cannot be read ({error})"
            return ""

    def _read(self, path: str) -> str:
        if not path.endswith(".ipynb"):
            return decode(self.tree.read(path), "replace")
        notebook = self.notebooks[path] = notebooks.read_notebook(self.tree.read(path))
        if cells := ", ".join(map(str, notebook.unparsed)):
            self.unreadable[path] = f"does not parse (cell {cells})"
        return "\n".join(notebook.lines)

    def syntax(self, module: Module) -> ast.Module | None:
        if module not in self._trees:
            try:
                self._trees[module], self._parsed[module.path] = syntax.parse(self.text(module))
            except syntax.UNPARSABLE as error:
                self._trees[module], why = None, "it is nested too deeply"
                if isinstance(error, SyntaxError):
                    why = f"line {error.lineno}: {error.msg}"
                self.unreadable[module.path] = f"does not parse ({why})"
        return self._trees[module]

    def parsable_text(self, path: str) -> str:
        self.syntax(self._by_path[path])
        return self._parsed[path]

    def find_unreadable(self) -> dict[str, str]:
        for module in self.modules:
            if module not in self._trees and self.syntax(module):
                del self._trees[module]  # Most are never needed again.
        return self.unreadable

    def may_hide_a_break(self, path: str) -> bool:
        """Return whether a file that was not understood has to do with vLLM, as far as its text tells."""
        module = self._by_path[path]
        text, stem = self.text(module), re.escape(module.name.rpartition(".")[2])
        if not text or "\0" in text or MENTION.search(text) or self.carriers.may_reach(module):
            return True
        importing = re.compile(rf"(?:from|import) [\w., ]*\b{stem}\b")
        return any(importing.search(self.text(other)) for other in self.checked)

    @memoized
    def lines(self, path: str) -> list[str]:
        return self.text(self._by_path[path]).split("\n")

    @functools.cached_property
    def mentioning(self) -> dict[Module, list[ast.AST]]:
        """The nodes of each module that names vLLM at all."""
        named = (
            m for m in self.modules if "vllm" in self.text(m).lower() or MENTION.search(m.path)
        )
        return {m: outlines.nodes_in(tree) for m in named if (tree := self.syntax(m))}

    @functools.cached_property
    def importers(self) -> set[Module]:
        return {m for m, nodes in self.mentioning.items() if any(map(imports_vllm, nodes))}

    @functools.cached_property
    def naming_variables(self) -> set[str]:
        return {
            m.path for m in self.mentioning if re.search(r"""['"]VLLM_|VLLM_\w+=""", self.text(m))
        }

    @functools.cached_property
    def carriers(self) -> Carriers:
        return Carriers(self, self.importers)

    @functools.cached_property
    def checked(self) -> dict[Module, None]:
        """Those that name vLLM, or what those take from it or build on it, as an ordered set."""
        bases = {
            last_name(base)
            for nodes in self.mentioning.values()
            for node in nodes
            if isinstance(node, ast.ClassDef) and MENTION.search(node.name)
            for base in node.bases
            if last_name(base) in self._class_names
        }
        self._near = self.importers | {m for m in self.mentioning if MENTION.search(m.path)}
        return {
            module: None
            for module in self.modules
            if module in self._near
            or module in self.carriers.spans
            or module.path in self.naming_variables
            or any(map(_uses_vllm, self.mentioning.get(module, ())))
            or (
                self._names_any(module, sorted(bases))
                and self._calls_an_engine(self.text(module))
                and self.syntax(module)
            )
        }

    def _calls_an_engine(self, text: str) -> bool:
        return not self.engine_methods.isdisjoint(METHOD_CALL.findall(text))

    def is_of_interest(self, function: Function) -> bool:
        """Return whether a function is near vLLM's imports, names it, uses a carrier or calls an engine."""
        if function.module not in self.checked:
            return False
        if function.module in self._near:
            return True
        if function.node not in self._interest:
            first, last = function.lines
            text = "\n".join(self.lines(function.module.path)[first - 1 : last])
            spans = self.carriers.spans.get(function.module, ())
            self._interest[function.node] = (
                any(start <= first <= end for start, end in spans)
                or bool(MENTION.search(text))
                or self._calls_an_engine(text)
            )
        return self._interest[function.node]

    @functools.cached_property
    def engine_methods(self) -> set[str]:
        """The methods of classes that are named after vLLM, or lie in a file that is."""
        return {
            member.name
            for module, nodes in self.mentioning.items()
            for node in nodes
            if isinstance(node, ast.ClassDef) and MENTION.search(f"{module.path} {node.name}")
            for member in node.body
            if isinstance(member, FunctionNode) and not member.name.startswith("__")
        }

    @memoized
    def reassigned_globals(self, module: Module) -> set[str]:
        found = re.findall(r"\n[ \t]+global ([\w, ]+)", self.text(module))
        return {name.strip() for names in found for name in names.split(",")}

    @functools.cached_property
    def _class_names(self) -> set[str]:
        pattern = re.compile(r"\nclass (\w+)")
        return {name for m in self.modules for name in pattern.findall("\n" + self.text(m))}

    def _names_any(self, module: Module, words: list[str]) -> bool:
        text = self.text(module)
        return any(word in text and re.search(rf"\b{word}\b", text) for word in words)

    @functools.cached_property
    def stored_attributes(self) -> dict[str, set[Module]]:
        """Attributes that the client sets on objects other than its own, and where."""
        stored: dict[str, set[Module]] = {}
        for module, nodes in self.mentioning.items():
            for node in nodes:
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                    if last_name(node.value) != "self":
                        stored.setdefault(node.attr, set()).add(module)
                elif isinstance(node, ast.Call) and last_name(node) == "setattr":
                    for key in node.args[1:2]:
                        if isinstance(key, ast.Constant):
                            stored.setdefault(str(key.value), set()).add(module)
            # A function outside any class may be made a method later.
            for function in (n for n in vars(nodes[0])["body"] if isinstance(n, FunctionNode)):
                for node in outlines.nodes_in(function):
                    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                        stored.setdefault(node.attr, set()).add(module)
        return stored

    @functools.cached_property
    def replaced(self) -> set[tuple[str, str]]:
        return {
            (last_name(node.value), node.attr)
            for nodes in self.mentioning.values()
            for node in nodes
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        }

    def replaces(self, definition: Class | Function) -> bool:
        """Return whether the client puts something else in its place, at a time that we cannot tell."""
        owner = definition.owner if isinstance(definition, Function) else None
        holder = owner.name if owner else definition.module.name.rpartition(".")[2]
        places = {(holder, definition.node.name), (definition.name, "__init__")}
        if definition.node.name == "__init__":
            places.add((definition.module.name.rpartition(".")[2], holder))
        return not places.isdisjoint(self.replaced)

    @functools.cached_property
    def defined_names(self) -> set[str]:
        pattern = re.compile(r"(?:def|class)\s+(\w+)")
        return {name for module in self.checked for name in pattern.findall(self.text(module))}

    @memoized
    def is_named_elsewhere(self, name: str) -> bool:
        """Return whether a module that is not checked, and so guards nothing, calls it."""
        others = (self.text(module) for module in self.modules if module not in self.checked)
        call = ("" if name.startswith(".") else r"(?<![\w.])(?<!def )") + re.escape(f"{name}(")
        return any(name in text and re.search(call, text) for text in others)

    def imports_of(self, name: str) -> Iterator[Reference]:
        """Yield the import statements that have `name` in them, parsing no further than is asked."""
        for module in self._importing(name):
            yield from self.references(module).get(name, ())

    @memoized
    def _importing(self, name: str) -> list[Module]:
        word = re.escape(name)
        line = re.compile(rf"(?:from|import) [\w., ]*\b{word}\b|import \([^)]*\b{word}\b")
        found = (m for m in self.modules if name in self.text(m) and line.search(self.text(m)))
        return sorted(found, key=lambda module: len(self.text(module)))

    @memoized
    def uses(self, name: str) -> list[Reference]:
        """Return where the client reads `name`, or imports a module of that name."""
        modules = [m for m in self.modules if self._names_any(m, [re.escape(name)])]
        return [use for module in modules for use in self.references(module).get(name, ())]

    @memoized
    def references(self, module: Module) -> dict[str, list[Reference]]:
        """Return the module's uses of each name, and enter its nodes in `parents` and `handed_to`."""
        found: dict[str, list[Reference]] = {}
        tree = self.syntax(module)
        pending: list[tuple[ast.AST, ast.AST, ast.AST]] = [(tree, tree, tree)] if tree else []
        while pending:
            node, owner, parent = pending.pop()
            names: list[str] = []
            if isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Load):
                names = [last_name(node)]
            elif isinstance(node, (ast.Import, ast.ImportFrom)):
                paths = [getattr(node, "module", None) or "", *(a.name for a in node.names)]
                names = [part for path in paths for part in path.split(".")]
            elif isinstance(node, DEFINITIONS):
                self.parents[node] = parent
            elif isinstance(node, ast.Call):
                given = [*node.args, *(word.value for word in node.keywords)]
                self.handed_to.update((argument, last_name(node)) for argument in given)
            for name in names:
                found.setdefault(name, []).append(Reference(node, module, owner))
            for part, children in ast.iter_fields(node):
                if part in ("annotation", "returns"):
                    continue
                is_inside = part == "body" and isinstance(node, DEFINITIONS)
                runs_in = node if is_inside and isinstance(node, FunctionNode) else owner
                pending += [
                    (child, runs_in, node if is_inside else parent)
                    for child in (children if isinstance(children, list) else [children])
                    if isinstance(child, ast.AST)
                ]
        return found
