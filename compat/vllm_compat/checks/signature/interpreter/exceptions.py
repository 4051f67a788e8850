"""`try`, `raise` and `assert`: a handler guards only against the exceptions that it names."""

import ast
import contextlib
import dataclasses
import re

from ..domain.definitions import Scope
from ..domain.faults import Break, Unbound
from ..domain.outlines import bound_names, flattened, last_name, nodes_in
from ..domain.store import Changes, PathEnd
from ..domain.values import DOUBT, NONE, TRUE, UNKNOWN, Const, Value
from ..semantics import guards
from ..semantics.run import Attempt, Handler, Run, Target

# What a clause catches, the name that it binds, and its body.
Clause = tuple[frozenset[str], str | None, list[ast.stmt]]
NARROW = 3
VLLMS_VERSION = re.compile(r"vllm.*__version__|version\('vllm'\)")


def names_in(node: ast.expr | None) -> frozenset[str]:
    if node is None:
        return frozenset({"BaseException"})
    names = map(last_name, node.elts if isinstance(node, ast.Tuple) else [node])
    # A constant that holds a tuple of exceptions may hold any.
    return frozenset("Exception" if name.isupper() or name.islower() else name for name in names)


def execute_try(run: Run, node: ast.Try, scope: Scope) -> None:
    clauses = [(names_in(h.type), h.name, h.body) for h in node.handlers]
    try:
        attempt(run, node.body, clauses, node.orelse, scope)
    except PathEnd:
        run.execute_block(node.finalbody, scope)
        raise
    run.execute_block(node.finalbody, scope)


def _gives_up(body: list[ast.stmt]) -> bool:
    last = body[-1] if body else None
    is_exit = isinstance(last, ast.Expr) and last_name(last.value) in ("exit", "_exit")
    return isinstance(last, ast.Raise) or is_exit


def _blames_version(body: list[ast.stmt], clause: list[ast.stmt], scope: Scope) -> bool:
    """Return whether a function tries one import, and names vLLM's version in the error if it fails."""
    last = clause[-1] if clause else None
    if not (scope.function and isinstance(last, ast.Raise) and last.exc):
        return False
    is_probe = len(body) == 1 and isinstance(body[0], (ast.Import, ast.ImportFrom))
    return is_probe and any(
        isinstance(node, ast.FormattedValue) and VLLMS_VERSION.search(ast.unparse(node.value))
        for node in nodes_in(last.exc)
    )


def attempt(
    run: Run, body: list[ast.stmt], clauses: list[Clause], orelse: list[ast.stmt], scope: Scope
) -> None:
    flow, store = run.flow, run.store
    handlers = [
        Handler(names, not _gives_up(clause), _blames_version(body, clause, scope))
        for names, _, clause in clauses
    ]
    current = Attempt(store.mark(), handlers, run.touches, len(list(flattened(body))) <= NARROW)
    after, risks = Target(current.mark), flow.risks
    flow.attempts.append(current)
    with contextlib.suppress(PathEnd):
        try:
            run.execute_block(body, scope)
        finally:
            flow.attempts.pop()
            is_risky, is_dated = flow.risks > risks, run.touches > current.touches
        _decided_block(run, orelse, scope, is_dated)
        after.exits.append((store.since(current.mark), NONE))
    for handler, (_, name, clause) in zip(current.handlers, clauses, strict=True):
        store.undo(current.mark)
        if not handler.arrivals and (is_risky or not is_dated):
            # It may be a fallback for other releases, which this one never needs.
            doubt: Changes = {(store.path, DOUBT): TRUE} if is_dated else {}
            handler.arrivals.append((doubt, UNKNOWN))
        with contextlib.suppress(PathEnd):
            store.merge(handler.arrivals)
            if handler.faults:
                guards.date_flags(run, body, scope)
            if name:
                store.write(scope.slots, name, UNKNOWN)
            _decided_block(run, clause, scope, is_dated)
            _leave_unbound(run, body, handler.faults, scope)
            after.exits.append((store.since(current.mark), NONE))
    store.undo(current.mark)
    store.merge(after.exits)


def _decided_block(run: Run, body: list[ast.stmt], scope: Scope, by_release: bool) -> None:
    run.flow.decided += by_release
    try:
        run.execute_block(body, scope)
    finally:
        run.flow.decided -= by_release


def _leave_unbound(run: Run, body: list[ast.stmt], faults: list[Break], scope: Scope) -> None:
    cause = next((f for f in faults if f.code == "import" and not f.undecided), None)
    if cause is None:
        return
    imports = (node for node, _, _ in flattened(body) if isinstance(node, ast.ImportFrom))
    for name in (name for node in imports for name in bound_names(node)):
        fault = dataclasses.replace(cause, name=name, file="", neighbours=())
        if scope.slots.data.get(name) == NONE:
            message = f"{name} is None, since its import failed: {cause.message}"
            fault = dataclasses.replace(fault, message=message)
            run.store.write(scope.slots, name, Const(None, instead_of=fault))
        elif name not in scope.slots.data:
            fault = dataclasses.replace(
                fault,
                exception="NameError",
                text=f"name {name!r} is not defined",
                message=f"{name} is used although its import failed: {cause.message}",
                written_at=(cause.file, cause.line),
            )
            run.store.write(scope.slots, name, Unbound(fault))


def execute_raise(run: Run, node: ast.Raise, scope: Scope) -> None:
    if node.exc:
        run.evaluate(node.exc, scope)
    run.throw(last_name(node.exc) or "Exception")
    raise run.store.leave()


def execute_assert(run: Run, node: ast.Assert, scope: Scope) -> None:
    def fail(_: Value) -> Value:
        run.throw("AssertionError")
        raise run.store.leave()

    guards.branch(run, node.test, scope, lambda _: NONE, fail)
