"""What the client's code asks of the release, in a form that the next release can be asked too.

A result that used only these is reused where the answers are the same; see `memory`.
"""

import ast
import functools
from collections.abc import Callable, Hashable

from ..domain.definitions import Module, Scope
from ..domain.faults import Break, Failed
from ..domain.outlines import nodes_in
from ..domain.parameters import Arguments
from ..domain.values import ABSENT, NONE, Const, External, Slots, Value
from . import modules
from .run import Run

PARTS_OF_A_VERSION_TEST = (
    *(ast.Compare, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq),
    *(ast.Call, ast.Name, ast.Attribute, ast.Constant),
)


def misfits(
    run: Run, callee: Hashable, arguments: Arguments, check: Callable[[Run], list[Break]]
) -> list[Break]:
    """Return how a call fails. That it fits is remembered by its shape; a failure is found anew."""
    keywords = tuple((name, value is ABSENT) for name, value in arguments.keywords.items())
    shape = len(arguments.positional), keywords, arguments.more_positional, arguments.more_keywords

    def ask(run: Run) -> Value:
        return Failed(faults) if (faults := check(run)) else NONE

    answer = run.consult(("fits", callee, shape), ask, lambda answer: answer is NONE)
    return answer.faults if isinstance(answer, Failed) else []


def version_test(run: Run, test: ast.expr, scope: Scope) -> Value:
    """Depend on how a comparison comes out, and not on the version that went into it."""
    with run.unnoticed():
        given = {name: modules.lookup(run, scope, name) for name in _names_in(test)}
    if not given or not all(_is_library(value) for value in given.values()):
        return run.evaluate(test, scope)
    fixed = Scope(scope.module, Slots({name: modules.lookup(run, scope, name) for name in given}))
    return run.consult(
        ("test", test, *given.values()),
        lambda run: run.evaluate(test, fixed),
        # Any other answer means that a part of it failed, which left a trace on the path.
        lambda answer: isinstance(answer, Const),
    )


def _is_library(value: Value) -> bool:
    return isinstance(value, External) or (isinstance(value, Module) and value.name == "vllm")


@functools.lru_cache(maxsize=2**12)
def _names_in(test: ast.expr) -> list[str]:
    nodes = nodes_in(test)
    is_simple = all(isinstance(node, PARTS_OF_A_VERSION_TEST) for node in nodes)
    if not (isinstance(test, ast.Compare) and is_simple):
        return []
    return [node.id for node in nodes if isinstance(node, ast.Name)]
