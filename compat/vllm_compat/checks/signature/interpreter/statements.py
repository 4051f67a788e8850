"""Execute statements."""

import ast
import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from ..domain.definitions import Imported, Module, Scope
from ..domain.faults import Failed
from ..domain.outlines import FunctionNode, bound_names, flattened, last_name, outline
from ..domain.store import PathEnd
from ..domain.values import (
    ABSENT,
    MAYBE,
    NONE,
    SURELY,
    UNKNOWN,
    Items,
    Table,
    Value,
    Wrapped,
    atoms,
    either,
    is_dated,
    mapped,
    options,
    presence,
    present,
    vague_from,
)
from ..rules import variables
from ..semantics import containers, guards, hints, modules
from ..semantics.run import Record, Run, Target
from . import exceptions

MAX_TURNS = 200
# Past this many statements in one function, loops are no longer unrolled.
MAX_STEPS = 5000


def execute(run: Run, node: ast.stmt, scope: Scope) -> None:
    run.flow.statement = node
    run.flow.steps += 1
    if scope.module.path in run.project.naming_variables:
        for name, place in variables.set_by(node):
            run.record(run.placed(variables.setting(name), place, scope))
    if handler := HANDLERS.get(type(node)):
        handler(run, node, scope)


def block(run: Run, body: list[ast.stmt], scope: Scope) -> Value:
    for node in body:
        execute(run, node, scope)
    return NONE


def module_body(run: Run, tree: ast.Module | None, record: Record) -> None:
    """Run a module, and note which names depend on the release, so that the others serve all releases."""
    body, scope = tree.body if tree else [], record.scope
    for index, node in enumerate(body):
        names = _all_bound(node)
        fresh, before, mark = names - record.dated_names, run.dependence, run.store.mark()
        record.dated_names |= names
        try:
            execute(run, node, scope)
        except PathEnd:
            record.result = None
            record.dated_names.update(*map(_all_bound, body[index:]))
            return
        if run.dependence == before:
            record.dated_names -= fresh
        else:
            changed = {slots for slots, _ in run.store.since(mark)}
            held = scope.slots.data.items()
            record.dated_names |= {n for n, v in held if getattr(v, "slots", None) in changed}
    for name in run.project.reassigned_globals(scope.module):
        known = scope.slots.data.get(name, UNKNOWN)
        # What the release decided would come out the same a second time.
        run.store.write(scope.slots, name, known if is_dated(known) else either([known, UNKNOWN]))


@functools.lru_cache(maxsize=2**14)
def _all_bound(node: ast.stmt) -> frozenset[str]:
    return frozenset(name for part, _, _ in flattened([node]) for name in bound_names(part))


def assign(run: Run, target: ast.expr, value: Value, scope: Scope) -> None:
    if isinstance(target, ast.Name):
        guards.forget(run, target.id)
        run.store.write(scope.slots, target.id, value)
    elif isinstance(target, ast.Attribute):
        guards.forget(run, target.attr)
        if ("narrowed", target.attr) in scope.slots.data:
            run.store.write(scope.slots, ("narrowed", target.attr), ABSENT)
        run.set_attribute(run.evaluate(target.value, scope), target.attr, value)
    elif isinstance(target, ast.Subscript):
        owner = run.evaluate(target.value, scope)
        key = run.evaluate(target.slice, scope)
        for table in (atom for atom in atoms(owner) if isinstance(atom, Table)):
            containers.put(run, table, key, value, (scope.module.path, target.lineno))
    elif isinstance(target, (ast.Tuple, ast.List)):
        for index, part in enumerate(target.elts):
            piece = mapped(value, functools.partial(_piece, index=index, targets=target.elts))
            assign(run, part.value if isinstance(part, ast.Starred) else part, piece, scope)


def _piece(whole: Value, index: int, targets: list[ast.expr]) -> Value:
    if isinstance(whole, Items) and whole.closed and index < len(whole.items):
        if not any(isinstance(target, ast.Starred) for target in targets[: index + 1]):
            return present(whole.items[index])
    return vague_from(whole)


def _assign(run: Run, node: ast.Assign, scope: Scope) -> None:
    value = run.dating(run.evaluate(node.value, scope))
    for target in node.targets:
        assign(run, target, value, scope)


def _annotated(run: Run, node: ast.AnnAssign, scope: Scope) -> None:
    if node.value:
        value = run.dating(run.evaluate(node.value, scope))
        assign(run, node.target, hints.refined(run, value, node.annotation, scope), scope)


def _augmented(run: Run, node: ast.AugAssign, scope: Scope) -> None:
    old, change = (run.evaluate(part, scope) for part in (node.target, node.value))
    if isinstance(old, Table):
        containers.update(run, old, change)
    elif isinstance(old, Items):
        assign(run, node.target, containers.combine(run, old, node.op, change), scope)
    else:
        # A counter in a loop that runs once here would otherwise pass for a constant.
        assign(run, node.target, vague_from(old, change), scope)


def _delete(run: Run, node: ast.Delete, scope: Scope) -> None:
    for target in node.targets:
        if isinstance(target, ast.Subscript):
            key = run.evaluate(target.slice, scope)
            for atom in atoms(run.evaluate(target.value, scope)):
                if isinstance(atom, Table):
                    containers.remove(run, atom, key)


def _if(run: Run, node: ast.If, scope: Scope) -> None:
    if last_name(node.test) == "TYPE_CHECKING":
        flow = run.flow
        saved = flow.quiet, flow.typing, flow.attempts
        flow.quiet, flow.typing, flow.attempts = True, True, []
        try:
            with contextlib.suppress(PathEnd):
                block(run, node.body, scope)
        finally:
            flow.quiet, flow.typing, flow.attempts = saved
        block(run, node.orelse, scope)
        return
    outside = run.flow.decided

    def take(taken: list[ast.stmt], other: list[ast.stmt]) -> Value:
        if run.flow.decided > outside:
            guards.date_flags(run, other, scope)
        return block(run, taken, scope)

    sides = node.body, node.orelse
    guards.branch(run, node.test, scope, lambda _: take(*sides), lambda _: take(*sides[::-1]))


def for_each(
    run: Run, source: Items, target: ast.expr, scope: Scope, body: Callable[[], Value]
) -> None:
    items = list(source.items)
    if not source.closed and all(ABSENT in atoms(i) or _is_literal(i) for i in items):
        items.append(vague_from(source))
    if len(items) > MAX_TURNS or (len(items) > 1 and run.flow.steps > MAX_STEPS):
        items = [present(either([*items, vague_from(source)]))]
    for each in items:

        def turn(each: Value = each) -> Value:
            shared = [conditions for atom, conditions in options(each) if atom is not ABSENT]
            if ABSENT in atoms(each):
                for key, fact in frozenset.intersection(*shared):
                    run.store.write(run.store.path, key, fact)
            assign(run, target, either(a for a in atoms(each) if a is not ABSENT), scope)
            return body()

        there, missing = presence(each)
        if not source.closed and not _is_literal(each):
            missing = SURELY
        run.store.fork((there, turn), (missing, lambda: NONE))


def _is_literal(value: Value) -> bool:
    first = value.items[0] if isinstance(value, Items) and value.items else value
    return hasattr(atoms(first)[0], "value")


def _loop(run: Run, node: ast.For | ast.AsyncFor | ast.While, scope: Scope) -> None:
    store, leaving = run.store, Target(run.store.mark())

    def body() -> Value:
        again = Target(store.mark())
        run.flow.loops.append((leaving, again))
        try:
            return finish(run, again, lambda: block(run, node.body, scope))
        finally:
            run.flow.loops.pop()

    def whole() -> Value:
        if isinstance(node, ast.While):
            guards.branch(run, node.test, scope, lambda _: body(), lambda _: NONE)
        else:
            source = containers.items_of(run, run.evaluate(node.iter, scope))
            for_each(run, source, node.target, scope, body)
        return block(run, node.orelse, scope)

    finish(run, leaving, whole)


def finish(run: Run, target: Target, body: Callable[[], Value]) -> Value:
    """Run `body`, and join its end with the paths that jumped to `target`."""
    escapes = run.store.escapes
    try:
        value = body()
        if not target.exits:
            return value
        target.exits.append((run.store.since(target.mark), value))
    except PathEnd:
        pass
    run.store.undo(target.mark)
    run.store.escapes -= target.in_doubt
    return run.store.merge(target.exits, all_came_back=run.store.escapes == escapes)


def jump(run: Run, target: Target, value: Value = NONE) -> None:
    target.exits.append((run.store.since(target.mark), value))
    target.in_doubt += run.store.in_doubt
    raise run.store.leave()


def _leave_turn(run: Run, node: ast.Break | ast.Continue, scope: Scope) -> None:
    if run.flow.loops:
        jump(run, run.flow.loops[-1][isinstance(node, ast.Continue)])


def _return(run: Run, node: ast.Return, scope: Scope) -> None:
    value = run.evaluate(node.value, scope) if node.value else NONE
    if run.flow.returns:
        jump(run, run.flow.returns[-1], value)


def _with(run: Run, node: ast.With | ast.AsyncWith, scope: Scope) -> None:
    suppressed: set[str] = set()
    for item in node.items:
        entered = run.evaluate(item.context_expr, scope)
        if isinstance(item.context_expr, ast.Call):
            if last_name(item.context_expr) in ("suppress", "raises", "assertRaises"):
                suppressed |= {n for a in item.context_expr.args for n in exceptions.names_in(a)}
        if item.optional_vars:
            inner = (a.inner if isinstance(a, Wrapped) else UNKNOWN for a in atoms(entered))
            assign(run, item.optional_vars, either(inner), scope)
    if suppressed:
        exceptions.attempt(run, node.body, [(frozenset(suppressed), None, [])], [], scope)
    else:
        block(run, node.body, scope)


def _match(run: Run, node: ast.Match, scope: Scope) -> None:
    level = MAYBE if is_dated(run.evaluate(node.subject, scope)) else SURELY

    def take(case: ast.match_case) -> Value:
        for part in ast.walk(case.pattern):
            if name := getattr(part, "name", None):
                run.store.write(scope.slots, name, UNKNOWN)
        return block(run, case.body, scope)

    cases = [(level, functools.partial(take, case)) for case in node.cases]
    run.store.fork(*cases, (SURELY, lambda: NONE))


def _import(run: Run, node: ast.Import, scope: Scope) -> None:
    run.see(node)
    for alias, name in zip(node.names, bound_names(node), strict=True):
        module = run.settle(modules.import_module(run, alias.name, scope.module), node, scope)
        if not alias.asname and "." in alias.name and module != UNKNOWN:
            module = run.settle(modules.import_module(run, name, scope.module), node, scope)
        run.store.write(scope.slots, name, module)


def _import_from(run: Run, node: ast.ImportFrom, scope: Scope) -> None:
    run.see(node)
    path = scope.module.absolute(node.level, node.module)
    if node.level and not scope.module.dated:
        source: Value = run.project.module(path, scope.module) or UNKNOWN
    else:
        source = modules.import_module(run, path, scope.module)
    if isinstance(source, Failed):
        [fault], names = source.faults, [alias.name for alias in node.names]
        message = f"vLLM has no module {path} to import {', '.join(names)} from."
        probe = {**fault.probe, "name": names[0]}
        source = Failed([dataclasses.replace(fault, message=message, probe=probe)])
    source = run.settle(source, node, scope)
    for alias in node.names:
        if alias.name != "*":
            value = run.settle(modules.import_name(run, source, alias.name), alias, scope)
            run.store.write(scope.slots, alias.asname or alias.name, value)
        elif isinstance(source, Module):
            for name in modules.public_names(run, source):
                run.store.write(scope.slots, name, Imported(source, name))


def _function(run: Run, node: FunctionNode, scope: Scope) -> None:
    for part in (*node.decorator_list, *node.args.defaults, *filter(None, node.args.kw_defaults)):
        run.evaluate(part, scope)
    function = modules.define_function(run, node, scope, [node.lineno, node.end_lineno or 0])
    run.store.write(scope.slots, node.name, function)
    _announce(run, function)


def _class(run: Run, node: ast.ClassDef, scope: Scope) -> None:
    for part in (*node.decorator_list, *node.bases):
        run.evaluate(part, scope)
    members = run.remember(
        ("outline", node), lambda: outline(node.body, lambda same: same, True), None, dated=False
    )
    assert members is not None
    cls = modules.define_class(run, node, scope, members)
    _announce(run, cls)
    block(run, node.body, Scope(scope.module, run.store.new(), scope, owner=cls))
    run.store.write(scope.slots, node.name, cls)


def _announce(run: Run, definition: Any) -> None:
    if not run.flow.inlined and not run.flow.quiet:
        defined = run.flow.record.defined
        defined[definition] = run.store.in_doubt and defined.get(definition, True)


HANDLERS: dict[type[ast.stmt], Callable[[Run, Any, Scope], object]] = {
    ast.Expr: lambda run, node, scope: run.evaluate(node.value, scope),
    ast.Assign: _assign,
    ast.AnnAssign: _annotated,
    ast.AugAssign: _augmented,
    ast.Delete: _delete,
    ast.If: _if,
    ast.For: _loop,
    ast.AsyncFor: _loop,
    ast.While: _loop,
    ast.Break: _leave_turn,
    ast.Continue: _leave_turn,
    ast.Return: _return,
    ast.With: _with,
    ast.AsyncWith: _with,
    ast.Match: _match,
    ast.Import: _import,
    ast.ImportFrom: _import_from,
    ast.FunctionDef: _function,
    ast.AsyncFunctionDef: _function,
    ast.ClassDef: _class,
    ast.Try: exceptions.execute_try,
    getattr(ast, "TryStar", ast.Try): exceptions.execute_try,
    ast.Raise: exceptions.execute_raise,
    ast.Assert: exceptions.execute_assert,
}
