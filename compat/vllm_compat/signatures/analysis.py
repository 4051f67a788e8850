"""Find the faults of one client against one release."""

from __future__ import annotations

import ast
import dataclasses
import sys
from dataclasses import dataclass, field

from . import functions, modules, overrides
from .definitions import Class, Function, Module, Scope
from .faults import Fault
from .project import Project
from .reach import Reach
from .release import Release
from .run import Record, Run
from .values import MAYBE

# Each of the client's frames, branches and imports is several frames of ours.
RECURSION_LIMIT = 6000


@dataclass
class Analysis:
    faults: list[Fault] = field(default_factory=list)
    undecided: list[Fault] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


def analyse(project: Project, release: Release) -> Analysis:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), RECURSION_LIMIT))
    run, result = Run(project, release), Analysis()
    with run.apart(Scope(Module("", "", dated=False))):
        records, doubted = _run_everything(run, result)
    reach = Reach(project, records, doubted)
    found: dict[tuple[str, int, str, str], Fault] = {}
    for node, record in records.items():
        for fault in record.faults:
            # vLLM calls a replacement later, outside any handler of the client's.
            is_deferred = "caller" in fault.probe or "original" in fault.probe
            level = reach.of(node, record.scope.module, None if is_deferred else fault.exception)
            if level == MAYBE:
                fault = dataclasses.replace(fault, undecided=True)
            key = fault.file, fault.line, fault.code, fault.name
            if level and (key not in found or (found[key].undecided and not fault.undecided)):
                found[key] = fault
    for _, fault in sorted(found.items()):
        (result.undecided if fault.undecided else result.faults).append(fault)
    return result


def _run_everything(run: Run, result: Analysis) -> tuple[dict[ast.AST, Record], set[ast.AST]]:
    records: dict[ast.AST, Record] = {}
    doubted: set[ast.AST] = set()
    pending: list[Module | Class | Function] = list(run.project.checked)
    for definition in pending:
        try:
            node, record = _run(run, definition)
        except RecursionError:
            module = definition if isinstance(definition, Module) else definition.module
            result.skipped.append(f"{definition.name} in {module.path} is nested too deeply")
            continue
        records[node] = record
        pending += record.defined
        doubted |= {inner.node for inner, in_doubt in record.defined.items() if in_doubt}
        run.classes += [inner for inner in record.defined if isinstance(inner, Class)]
    return records, doubted


def _run(run: Run, definition: Module | Class | Function) -> tuple[ast.AST, Record]:
    if isinstance(definition, Module):
        tree = run.project.syntax(definition)
        assert tree is not None
        return tree, modules.module_record(run, definition)
    if isinstance(definition, Function):
        before = run.touches
        record = functions.record_of(run, definition)
        record.refuses_release = record.result is None and run.touches > before
        return definition.node, record
    with run.apart(Scope(definition.module), quiet=False) as record:
        overrides.of_subclass(run, definition)
    return definition.node, record
