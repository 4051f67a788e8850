"""Find the faults of one client against one release."""

import dataclasses
import gc
import sys
from dataclasses import dataclass, field

from .domain.faults import Break
from .domain.values import MAYBE
from .interpreter import attributes, expressions, functions, statements
from .libraries import library
from .reach import Reach
from .reuse.memory import Stale
from .rules import variables
from .semantics import containers
from .semantics.run import Run
from .source.project import Project
from .source.release import Release
from .survey import Survey

# Each of the client's frames, branches and imports is several frames of ours.
RECURSION_LIMIT = 6000


class Interpreter(Run):
    evaluate = expressions.evaluate
    has_attribute = attributes.exists
    set_attribute = attributes.write
    inline = functions.inline
    record_of = functions.record_of
    execute_block = statements.block
    execute = statements.execute
    execute_module = statements.module_body
    call_library = library.call
    is_subset = containers.is_subset


@dataclass
class Analysis:
    faults: list[Break] = field(default_factory=list)
    undecided: list[Break] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    variables: list[Break] = field(default_factory=list)  # Where one is surely set.


def analyse(project: Project, release: Release) -> Analysis:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), RECURSION_LIMIT))
    was_collecting = gc.isenabled()
    # Otherwise the collector walks every syntax tree again and again, for little garbage.
    gc.disable()
    is_first = not project.shared
    try:
        return _faults(Survey(Interpreter(project, release)))
    except Stale:
        project.shared.clear()
        return _faults(Survey(Interpreter(project, release)))
    finally:
        if is_first:
            # What has been built by now lives on, and holds few cycles.
            gc.freeze()
        if was_collecting:
            gc.enable()


def _faults(survey: Survey) -> Analysis:
    records, reach = survey.likely_records(), Reach(survey)
    result = Analysis(skipped=survey.skipped)
    # A flag that one caller turns off on this release may be turned on by nobody else.
    switched_off = {name for record in records.values() for name in record.switched_off}
    misdeclared = {pair for record in records.values() for pair in record.misdeclared}
    found: dict[tuple[str, int, str, str], Break] = {}
    for node, record in records.items():
        for fault in record.faults:
            # vLLM calls a replacement later, outside any handler of the client's.
            is_deferred = "caller" in fault.probe or "original" in fault.probe
            level = reach.of(
                node, record.scope.module, None if is_deferred else fault.exception or None
            )
            if (
                level == MAYBE
                or fault.flags & switched_off
                or (node, fault.probe.get("path")) in misdeclared
            ):
                fault = dataclasses.replace(fault, undecided=True)
            key = fault.file, fault.line, fault.code, fault.name
            if level and (key not in found or (found[key].undecided and not fault.undecided)):
                found[key] = fault
    for _, fault in sorted(found.items()):
        if fault.code == variables.CODE:
            result.variables += [fault] * (not fault.undecided)
        else:
            (result.undecided if fault.undecided else result.faults).append(fault)
    return result
