"""A test that is skipped on a release, or expected to fail there, is guarded against it."""

import ast
from dataclasses import dataclass

from ..domain import outlines
from ..domain.definitions import Function, Scope
from ..domain.values import (
    FALSE,
    MAYBE,
    NEVER,
    SURELY,
    TRUE,
    UNKNOWN,
    Items,
    Value,
    chances,
    in_doubt,
    options,
)
from . import guards, modules
from .run import Run

# By the name of each, the truth of its condition under which the test still runs.
CONDITIONAL = {
    "pytest.mark.skipif": False,
    "pytest.mark.xfail": False,
    "unittest.skipIf": False,
    "unittest.skipUnless": True,
}
UNCONDITIONAL = (
    "pytest.mark.skip",
    "pytest.mark.xfail",
    "unittest.skip",
    "unittest.expectedFailure",
)
OF_ALL = "pytestmark"


@dataclass(frozen=True)
class Mark(Value):
    runs: int  # How surely the test runs, and has to pass.


def made_by(run: Run, name: str, call: ast.Call, scope: Scope) -> Mark:
    given = [*call.args, *(word.value for word in call.keywords if word.arg == "condition")]
    if name not in CONDITIONAL or not given:
        return Mark(NEVER)
    condition = given[0]
    if isinstance(condition, ast.Constant) and isinstance(condition.value, str):
        try:  # pytest evaluates a string in the test's module.
            condition = ast.parse(condition.value.strip(), mode="eval").body
        except SyntaxError:
            return Mark(SURELY)
    true, false = chances(guards.branch(run, condition, scope, lambda _: TRUE, lambda _: FALSE))
    return Mark(true if CONDITIONAL[name] else false)


def chance_to_run(run: Run, function: Function) -> int:
    """Return how surely pytest runs the function, by its marks and those of its class and module."""
    owner, in_module = function.owner, OF_ALL in run.project.text(function.module)
    if not (in_module or function.node.name.startswith("test") or (owner and "Test" in owner.name)):
        return SURELY
    nodes = [*function.node.decorator_list, *(owner.node.decorator_list if owner else ())]
    for statement in owner.node.body if owner else ():
        if isinstance(statement, ast.Assign) and outlines.last_name(statement.targets[0]) == OF_ALL:
            nodes.append(statement.value)
    scope, chance = function.closure or Scope(function.module), SURELY
    with run.apart(scope):
        values = [run.evaluate(node, scope) for node in nodes]
        values.append(modules.lookup(run, Scope(function.module), OF_ALL) if in_module else UNKNOWN)
        chance = min(map(_chance, values))
    return chance


def _chance(value: Value) -> int:
    """Return how surely a test runs under this mark, choice of marks or list of marks."""
    best = NEVER
    for atom, conditions in options(value):
        if isinstance(atom, Items):
            chance = min(map(_chance, atom.items), default=SURELY)
        elif isinstance(atom, Mark):
            chance = atom.runs
        else:
            chance = NEVER if getattr(atom, "name", None) in UNCONDITIONAL else SURELY
        best = max(best, min(chance, MAYBE) if in_doubt(conditions) else chance)
    return best
