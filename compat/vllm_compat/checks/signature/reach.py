"""Whether a release ever gets to a function or module, given the guards around its uses."""

import ast
from collections.abc import Iterable

from .domain.definitions import Module
from .domain.faults import BROAD, Break, ancestors
from .domain.outlines import FunctionNode, last_name, nodes_in, parameters_of
from .domain.values import MAYBE, NEVER, SURELY
from .interpreter.exceptions import names_in
from .source.carriers import IMPORTS
from .source.project import Reference
from .survey import Survey

INSPECTORS = ("signature", "getfullargspec", "fields")


class Reach:
    def __init__(self, survey: Survey) -> None:
        self.survey, self.project = survey, survey.project
        self._known: dict[tuple[ast.AST, str | None, bool], int] = {}

    def of(self, node: ast.AST, module: Module, exception: str | None, direct: bool = True) -> int:
        """Return how surely `node` runs, and `exception` gets out of it uncaught."""
        key = node, exception, direct
        if key not in self._known:
            # Code that only calls itself is reached from outside, if at all.
            self._known[key] = MAYBE if node in self.survey.doubted else SURELY
            self._known[key] = min(self._known[key], self._compute(node, module, exception, direct))
        return self._known[key]

    def _compute(self, node: ast.AST, module: Module, exception: str | None, direct: bool) -> int:
        if isinstance(node, ast.Module):
            if "__main__" in self.project.text(module):
                return SURELY
            candidates = self.project.imports_of(module.name.rpartition(".")[2])
            imports = (u for u in candidates if u.module != module and self._imports(u, module))
            return self._best(imports, None, direct)
        self.project.references(module)
        parent, name = self.project.parents[node], getattr(node, "name", "")
        level = min(self.of(parent, module, None), self._constructible(parent, node))
        if isinstance(parent, ast.ClassDef) and _is_refused(self.survey, parent, module):
            level = min(level, MAYBE)
        if name == "__init__":
            name, node = getattr(parent, "name", name), parent
        elif name.startswith("__") and name.endswith("__"):
            return level
        is_method = isinstance(parent, ast.ClassDef) and node is not parent
        if self.project.is_named_elsewhere(f".{name}" if is_method else name):
            return level
        uses = [
            use
            for use in self.project.uses(name)
            if not isinstance(use.node, IMPORTS) and not self._is_inside(use.owner, node)
            if not is_method or isinstance(use.node, ast.Attribute)
        ]
        return level and min(level, self._best(uses, exception, direct))

    def _best(self, uses: Iterable[Reference], exception: str | None, direct: bool) -> int:
        """Return how surely the likeliest use is reached. Without any, the client's users surely reach it."""
        levels = []
        for use in uses:
            levels.append(self._through(use, exception, direct))
            if levels[-1] == SURELY:
                break
        return max(levels, default=SURELY)

    def _constructible(self, parent: ast.AST, method: ast.AST) -> int:
        """Return NEVER if the class's constructor refuses the release, which guards its other methods."""
        for member in parent.body if isinstance(parent, ast.ClassDef) else ():
            if getattr(member, "name", "") == "__init__" and member is not method:
                if self.survey.refuses_release(member):
                    return NEVER
        return SURELY

    def _is_inside(self, node: ast.AST | None, outer: ast.AST) -> bool:
        while node is not None and node is not outer:
            node = self.project.parents.get(node)
        return node is outer

    def _imports(self, use: Reference, module: Module) -> bool:
        node = use.node
        if isinstance(node, ast.ImportFrom):
            source = use.module.absolute(node.level, node.module)
            paths = [f"{source}.{alias.name}" for alias in node.names]
        else:
            paths = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        prefixes = {".".join(p.split(".")[: n + 1]) for p in paths for n in range(p.count(".") + 1)}
        return any(self.project.module(prefix, use.module) == module for prefix in prefixes)

    def _through(self, use: Reference, exception: str | None, direct: bool) -> int:
        if use.module not in self.project.checked:
            return SURELY
        record, best = self.survey.record(use.owner), NEVER
        for in_doubt, caught in record.seen.get(use.node, ()) if record else ():
            catching = caught & ancestors(exception) if exception else frozenset()
            if not catching - BROAD:
                # A catch-all far above the fault keeps a program alive, but guards nothing.
                best = max(best, MAYBE if in_doubt or (catching and direct) else SURELY)
        if exception and self._is_tried_by_callee(use, exception):
            best = min(best, MAYBE)
        return best and min(best, self.of(use.owner, use.module, exception, direct=False))

    def _is_tried_by_callee(self, use: Reference, exception: str) -> bool:
        """Return whether it is handed to a function of the client's that has a handler for `exception`."""
        name = self.project.handed_to.get(use.node)
        callees = (node for node in self.project.parents if getattr(node, "name", "") == name)
        caught = (n.type for c in callees for n in nodes_in(c) if isinstance(n, ast.ExceptHandler))
        return any(kind is None or ancestors(exception) & {*names_in(kind)} for kind in caught)


def _is_refused(survey: Survey, cls: ast.ClassDef, module: Module) -> bool:
    """Return whether the client itself looks for a misfit of the base's constructor, and refuses it.

    The refusal may come in a launcher and the break in a worker, so which runs first is not known.
    """
    bases = set(map(last_name, cls.bases))
    misfits = [
        fault
        for member in cls.body
        if getattr(member, "name", "") == "__init__" and (record := survey.record(member))
        for fault in record.faults
        if fault.code == "call" and fault.probe["target"][1].removesuffix(".__init__") in bases
    ]
    tree = survey.project.syntax(module)
    checks = (n for n in tree.body if isinstance(n, FunctionNode)) if tree and misfits else ()
    return any(
        all(_looks_for(check, fault) for fault in misfits)
        and any(isinstance(use.node, ast.expr) for use in survey.project.uses(check.name))
        for check in checks
        if not parameters_of(check.args) and survey.refuses_release(check)
    )


def _looks_for(check: FunctionNode, fault: Break) -> bool:
    nodes, base = nodes_in(check), fault.probe["target"][1].removesuffix(".__init__")
    inspected = {
        last_name(part)
        for node in nodes
        if isinstance(node, ast.Call) and last_name(node) in INSPECTORS
        for part in nodes_in(node)
    }
    asked = {node.value for node in nodes if isinstance(node, ast.Constant)}
    return base in inspected and (fault.probe["problem"] == "count" or fault.name in asked)
