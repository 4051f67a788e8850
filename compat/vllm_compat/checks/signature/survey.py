"""Run each function, class and module of the client on its own, as far as is needed."""

import ast

from .domain.definitions import Class, Function, Module, Scope
from .interpreter import functions
from .rules import patches
from .semantics import modules
from .semantics.run import Record, Run

Definition = Module | Class | Function


class Survey:
    def __init__(self, run: Run) -> None:
        self.run, self.project = run, run.project
        self.skipped: list[str] = []
        # Defined only on paths that are in doubt.
        self.doubted: set[ast.AST] = set()
        self._records: dict[ast.AST, Record] = {}
        self._defined: dict[ast.AST, Class | Function] = {}
        self._refusing: set[ast.AST] = set()

    def likely_records(self) -> dict[ast.AST, Record]:
        """Return the records of all that could hold a fault."""
        pending: list[Definition] = list(self.project.checked)
        for definition in pending:
            if not isinstance(definition, Function) or self.project.is_of_interest(definition):
                pending += self._take(definition).defined
        return dict(self._records)

    def record(self, node: ast.AST) -> Record | None:
        """Return the definition's record, or None if the release never gets as far as defining it."""
        if node not in self._records:
            if node not in self._defined and node in self.project.parents:
                self.record(self.project.parents[node])
            if node in self._defined:
                self._take(self._defined[node])
        return self._records.get(node)

    def refuses_release(self, node: ast.AST) -> bool:
        return self.record(node) is not None and node in self._refusing

    def _take(self, definition: Definition) -> Record:
        module = definition if isinstance(definition, Module) else definition.module
        node = self.project.syntax(module) if isinstance(definition, Module) else definition.node
        assert node is not None
        before = self.run.touches
        try:
            record = self._execute(definition)
        except RecursionError:
            self.skipped.append(f"{definition.name} in {module.path} is nested too deeply")
            record = Record(Scope(module))
        self._records[node] = record
        if record.result is None and self.run.touches > before:
            self._refusing.add(node)
        for inner, in_doubt in record.defined.items():
            self._defined[inner.node] = inner
            if in_doubt:
                self.doubted.add(inner.node)
            if isinstance(inner, Class):
                self.run.classes.append(inner)
        return record

    def _execute(self, definition: Definition) -> Record:
        if isinstance(definition, Module):
            return modules.module_record(self.run, definition)
        if isinstance(definition, Function):
            return functions.record_of(self.run, definition)
        with self.run.apart(Scope(definition.module), quiet=False) as record:
            patches.of_subclass(self.run, definition)
        return record
