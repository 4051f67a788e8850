"""Run the client's own functions: once with unknown arguments, and again where they matter."""

from __future__ import annotations

import ast

from . import classes, containers, expressions, hints, statements
from .definitions import Bound, Class, Function, Instance, Module, Scope
from .outlines import FunctionNode, nodes_in, parameters_of
from .parameters import Arguments, Partial, signature_of
from .project import is_vllm
from .run import Record, Run, Target
from .store import PathEnd
from .values import (
    ABSENT,
    DOUBT,
    NONE,
    OTHERS,
    UNKNOWN,
    Const,
    Items,
    Table,
    Value,
    Wrapped,
    atoms,
    choice,
    either,
    is_dated,
    options,
    vague_from,
)

MAX_DEPTH = 5
SHORT_LINES = 40


def record_of(run: Run, function: Function) -> Record:
    def execute() -> Record:
        scope = Scope(function.module, parent=function.closure, function=function)
        with run.apart(scope, quiet=False) as record:
            run.running[function] = record
            try:
                _bind_unknown(run, function, scope)
                record.result = _body(run, function, function.node, scope)
            except PathEnd:
                record.result = None
            finally:
                del run.running[function]
        return record

    if function in run.running:
        run.pin()
        return run.running[function]
    return run.remember(function, execute, Record(Scope(function.module)), dated=False)


def _bind_unknown(run: Run, function: Function, scope: Scope) -> None:
    node, outer = function.node.args, function.closure or Scope(function.module)
    values = {p.arg: _parameter(run, p, outer) for p in parameters_of(node)}
    if function.owner and values and "staticmethod" not in function.decorators:
        on_class = "classmethod" in function.decorators or function.node.name == "__new__"
        own = function.owner if on_class else Instance(function.owner, slots=run.store.new())
        scope.receiver = values[next(iter(values))] = own
    if node.vararg:
        values[node.vararg.arg] = UNKNOWN
    if node.kwarg:
        values[node.kwarg.arg] = Table(run.store.new({OTHERS: UNKNOWN}))
    scope.slots = run.store.new(dict(values))


def _parameter(run: Run, parameter: ast.arg, scope: Scope) -> Value:
    value = hints.declared(run, parameter.annotation, scope)
    if value == UNKNOWN and parameter.arg.endswith(("kwargs", "params", "args", "options")):
        if parameter.annotation and "dict" in ast.unparse(parameter.annotation).lower():
            return Table(run.store.new({OTHERS: UNKNOWN}))
    return value


def _body(run: Run, function: Function, node: FunctionNode, scope: Scope) -> Value:
    flow, target = run.flow, Target(run.store.mark())
    saved = flow.loops, flow.yields, flow.statement
    flow.loops, flow.yields = [], []
    flow.returns.append(target)
    try:
        result = statements.finish(run, target, lambda: statements.block(run, node.body, scope))
        yielded = flow.yields
    finally:
        flow.returns.pop()
        flow.loops, flow.yields, flow.statement = saved
    if yielded and any(name.endswith("contextmanager") for name in function.decorators):
        return Wrapped(either(yielded))
    if yielded:
        return Items((either(yielded),), closed=False)
    outer = Scope(function.module, parent=function.closure, receiver=scope.receiver)
    if function.owner and _is_stub(node):
        result = UNKNOWN
    return result if function.dated else hints.refined(run, result, node.returns, outer)


def _is_stub(node: FunctionNode) -> bool:
    return all(
        isinstance(s, ast.Pass) or isinstance(getattr(s, "value", None), ast.Constant)
        for s in node.body
    )


def call(run: Run, function: Function, receiver: Value | None, arguments: Arguments) -> Value:
    before = run.touches
    if _is_worth_inlining(run, function, arguments):
        try:
            result: Value | None = inline(run, function, receiver, arguments)
        except PathEnd:
            result = None
    else:
        for table in (a for a in arguments.values() if isinstance(a, Table)):
            if not function.dated and _removes_keys(function):
                containers.lose_track(run, table)
        run.flow.risks += 1
        _forget_fields(run, receiver)
        if not _may_matter(run, function):
            scope = function.closure or Scope(function.module)
            unknown = vague_from(*arguments.values())
            return hints.refined(run, unknown, function.node.returns, scope)
        result = run.rely_on(("result", function), lambda run: record_of(run, function).result)
        result = None if result is None else _copied(run, result)
    if result is None:
        if run.touches > before:
            raise PathEnd
        # An abstract method, most likely.
        return hints.declared(run, function.node.returns, Scope(function.module))
    return result


def property_value(run: Run, function: Function, receiver: Instance) -> Value:
    if function.dated:
        scope = Scope(function.module, receiver=receiver)
        return hints.instance_of(run, function.node.returns, scope)
    return call(run, function, None, Arguments())


def _copied(run: Run, value: Value) -> Value:
    """Each call makes a new dict."""
    return choice(
        (containers.merged(run, atom) if isinstance(atom, Table) else atom, conditions)
        for atom, conditions in options(value)
    )


def _removes_keys(function: Function) -> bool:
    nodes = nodes_in(function.node)
    return any(isinstance(n, ast.Delete) or getattr(n, "attr", "") == "pop" for n in nodes)


def _may_matter(run: Run, function: Function) -> bool:
    if function.module in run.project.checked_set:
        return True

    def builds_dict() -> bool:
        nodes = nodes_in(function.node)
        return any(isinstance(n, ast.Dict) or getattr(n, "id", "") == "dict" for n in nodes)

    return _is_short(function) and run.remember(("dict", function), builds_dict, False, False)


def _is_short(function: Function) -> bool:
    return function.lines[1] - function.lines[0] < SHORT_LINES


def _forget_fields(run: Run, receiver: Value | None) -> None:
    """A method that we did not follow may have set them anew."""
    if isinstance(receiver, Instance) and receiver.slots:
        bodies = [cls.body["fields"] for cls in classes.lineage(run, receiver.cls).classes]
        for name in list(receiver.slots.data):
            if len({setter for fields in bodies for setter, _ in fields.get(name, ())}) > 1:
                run.store.write(receiver.slots, name, either([receiver.slots.data[name], ABSENT]))


def _is_worth_inlining(run: Run, function: Function, arguments: Arguments) -> bool:
    flow = run.flow
    if function in flow.inlined or function is flow.record.scope.function:
        return False
    if len(flow.inlined) >= MAX_DEPTH or flow.steps > statements.MAX_STEPS:
        return False
    given = [atom for value in arguments.values() for atom in atoms(value)]
    if any(map(_is_telling, given)) or function.closure:
        return True
    is_near = function.module in run.project.checked_set
    if is_near and any(isinstance(atom, Table) and atom.entries() for atom in given):
        return True
    named = signature_of(function.node.args)
    if is_near and named.double_star and set(arguments.keywords) - set(named.keywords):
        return True
    has_constants = any(isinstance(atom, (Const, Items)) for atom in given) or named.optional
    return is_near and _is_short(function) and bool(has_constants or flow.attempts)


def _is_telling(atom: Value) -> bool:
    """Whether it comes from the release, or names it."""
    if isinstance(atom, Const):
        return atom.dated or (isinstance(atom.value, str) and is_vllm(atom.value))
    if isinstance(atom, Instance):
        return atom.cls.dated
    if isinstance(atom, (Bound, Partial)):
        return _is_telling(atom.function)
    return isinstance(atom, (Class, Function, Module, Table, Items)) and is_dated(atom)


def inline(run: Run, function: Function, receiver: Value | None, arguments: Arguments) -> Value:
    node = run.release.whole(function) if function.dated else function.node
    scope = Scope(function.module, run.store.new(), function.closure, function, receiver)
    path = run.store.path
    known = dict(path.data)
    run.flow.inlined.append(function)
    try:
        _bind(run, node, scope, arguments)
        result = _body(run, function, node, scope)
    finally:
        run.flow.inlined.pop()
    # The callee's conditions are about its own variables.
    for key in {*known, *path.data} - {DOUBT}:
        if path.data.get(key) != known.get(key):
            run.store.write(path, key, known.get(key, ABSENT))
    return result


def _bind(run: Run, node: FunctionNode, scope: Scope, arguments: Arguments) -> None:
    signature, values = signature_of(node.args), scope.slots.data
    given = [*([] if scope.receiver is None else [scope.receiver]), *arguments.positional]
    outer = scope.parent or Scope(scope.module)
    defaults = dict(zip(reversed(signature.positional), reversed(node.args.defaults), strict=False))
    defaults |= {
        p.arg: d for p, d in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True) if d
    }
    values.update(zip(signature.positional, given, strict=False))
    for parameter in parameters_of(node.args):
        value = values.get(parameter.arg) or arguments.keywords.get(parameter.arg, ABSENT)
        if ABSENT in atoms(value):
            fallback: Value = UNKNOWN
            is_open = arguments.more_keywords or arguments.more_positional
            if parameter.arg in defaults and not is_open:
                with run.apart(outer):
                    fallback = expressions.evaluate(run, defaults[parameter.arg], outer)
            value = choice((fallback if a is ABSENT else a, when) for a, when in options(value))
        is_typed = not scope.module.dated and value != NONE
        values[parameter.arg] = (
            hints.refined(run, value, parameter.annotation, outer) if is_typed else value
        )
    if signature.star:
        rest = tuple(given[len(signature.positional) :])
        values[signature.star] = Items(rest, closed=not arguments.more_positional)
    if signature.double_star:
        extra = [name for name in arguments.keywords if name not in signature.keywords]
        values[signature.double_star] = containers.from_keywords(run, arguments, extra)
