"""Apply an operation to a value that is one of several, where it may fail for only some."""

import dataclasses
from collections.abc import Callable

from ..domain.definitions import Scope
from ..domain.faults import Break, Failed
from ..domain.store import PathEnd
from ..domain.values import (
    ABSENT,
    DOUBT,
    NONE,
    Choice,
    Conditions,
    Option,
    Unknown,
    Value,
    choice,
    in_doubt,
)
from . import guards
from .run import Run


def each(run: Run, value: Value, scope: Scope, operation: Callable[[Value], Value]) -> Value:
    if not isinstance(value, Choice):
        return operation(value)
    # Whether a value is None at the wrong time is not a question about the release.
    candidates = [(a, when) for a, when in value.options if a != NONE and a is not ABSENT]
    results: list[Option] = []
    failures: list[tuple[Break, Conditions]] = []
    failing = 0
    for atom, conditions in candidates:
        try:
            result = operation(atom)
        except PathEnd:
            continue
        if isinstance(result, Failed):
            failures += [(fault, conditions) for fault in result.faults]
            failing += 1
            result = result.value
        results.append((result, conditions))
    if not failures:
        return choice(results)
    has_stranger = any(isinstance(atom, Unknown) for atom, _ in candidates)
    is_sure = any(not in_doubt(conditions) for _, conditions in failures)
    faults = []
    for fault, conditions in failures:
        if failing == len(candidates):
            decided = is_sure or len(candidates) > 1
        else:
            decided = _is_met(run, conditions, scope, has_stranger)
            if fault.code == "override" and not has_stranger:
                # Another of the client's engines takes the same call.
                fault, decided = dataclasses.replace(fault, undecided=False), True
        undecided = fault.undecided or not decided
        certain = fault.certain and failing == len(candidates)
        faults.append(dataclasses.replace(fault, undecided=undecided, certain=certain))
    return Failed(faults, choice(results))


def _is_met(run: Run, conditions: Conditions, scope: Scope, has_stranger: bool) -> bool:
    """Return whether the failing alternative gets here.

    Callers may see to it that it does not. But a function that itself asks about the condition
    which chose the alternative expects both answers.
    """
    if not conditions or in_doubt(conditions):
        return False
    known = run.store.path.data
    if all(key in known for key, _ in conditions):
        return True
    if has_stranger and any(key is not DOUBT for key in known):
        return False
    asked = guards.subjects_in(scope.function.node) if scope.function else None
    return all(
        key in known or asked is None or (isinstance(key, tuple) and key[0] in asked)
        for key, _ in conditions
    )
