"""Evaluate expressions."""

import ast
import itertools
from collections.abc import Callable
from typing import Any

from ..domain.definitions import Scope
from ..domain.faults import Failed, Unbound
from ..domain.outlines import parameters_of
from ..domain.values import (
    ABSENT,
    DOUBTFUL,
    NONE,
    SURELY,
    UNKNOWN,
    Choice,
    Const,
    Items,
    Slots,
    Table,
    Value,
    Variables,
    atoms,
    choice,
    is_dated,
    mapped,
    options,
    plain,
    vague_from,
)
from ..semantics import containers, guards, modules
from ..semantics.run import Run
from . import attributes, calls, statements


def evaluate(run: Run, node: ast.expr, scope: Scope) -> Value:
    handler = HANDLERS.get(type(node))
    if handler:
        return handler(run, node, scope)
    parts = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr))
    return vague_from(*[evaluate(run, part, scope) for part in parts])


def _name(run: Run, node: ast.Name, scope: Scope) -> Value:
    if node.id in run.project.defined_names:
        run.see(node)
    value = modules.lookup(run, scope, node.id)
    if isinstance(value, (Unbound, Choice)) and any(type(a) is Unbound for a in atoms(value)):
        if all(isinstance(atom, Unbound) for atom in atoms(value)):
            return run.settle(Failed([vars(atoms(value)[0])["fault"]]), node, scope)
        return choice(option for option in options(value) if type(option[0]) is not Unbound)
    return value


def _attribute(run: Run, node: ast.Attribute, scope: Scope) -> Value:
    if node.attr in run.project.defined_names:
        run.see(node)
    owner = evaluate(run, node.value, scope)
    if ("narrowed", node.attr) in scope.slots.data:
        narrowed = scope.slots.data.get(("narrowed", ast.unparse(node)), ABSENT)
        if ABSENT not in atoms(narrowed):
            return narrowed
    return run.settle(attributes.read(run, owner, node.attr, scope), node, scope)


def _sequence(run: Run, node: ast.List | ast.Tuple | ast.Set, scope: Scope) -> Value:
    items: list[Value] = []
    # An empty list is there to be filled, perhaps where we do not look.
    closed = bool(node.elts) or isinstance(node, ast.Tuple)
    for element in node.elts:
        if isinstance(element, ast.Starred):
            spread = containers.items_of(run, evaluate(run, element.value, scope))
            items += spread.items
            closed &= spread.closed
        else:
            items.append(evaluate(run, element, scope))
    return Items(tuple(items), closed)


def _dict(run: Run, node: ast.Dict, scope: Scope) -> Value:
    table = Table(run.store.new())
    for key, value in zip(node.keys, node.values, strict=True):
        if key is None:
            containers.update(run, table, evaluate(run, value, scope))
        else:
            name, entry = evaluate(run, key, scope), evaluate(run, value, scope)
            containers.put(run, table, name, entry, (scope.module.path, key.lineno))
    return table


def _comprehension(
    run: Run, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp, scope: Scope
) -> Value:
    inner = Scope(
        scope.module, run.store.new(kind=Variables), scope, scope.function, scope.receiver
    )
    table, gathered = Table(run.store.new()), run.store.new()
    sources: list[Items] = []
    turns = itertools.count()

    def produce() -> None:
        if isinstance(node, ast.DictComp):
            key, value = evaluate(run, node.key, inner), evaluate(run, node.value, inner)
            containers.put(run, table, key, value, None)
        else:
            run.store.write(gathered, next(turns), evaluate(run, node.elt, inner))

    def loop(depth: int) -> Value:
        if depth == len(node.generators):
            produce()
            return NONE
        generator = node.generators[depth]

        def check(index: int) -> Value:
            if index == len(generator.ifs):
                return loop(depth + 1)
            test = generator.ifs[index]
            return guards.branch(run, test, inner, lambda _: check(index + 1), lambda _: NONE)

        sources.append(containers.items_of(run, evaluate(run, generator.iter, inner)))
        statements.for_each(run, sources[-1], generator.target, inner, lambda: check(0))
        return NONE

    loop(0)
    if isinstance(node, ast.DictComp):
        return table
    items = tuple(value for _, value in Table(gathered).entries())
    tests = [test for generator in node.generators for test in generator.ifs]
    dated = any(source.dated for source in sources) or bool(tests and any(map(is_dated, items)))
    return Items(items, all(source.closed for source in sources), dated)


def _boolean(run: Run, node: ast.BoolOp, scope: Scope) -> Value:
    def from_part(index: int) -> Value:
        if index == len(node.values) - 1:
            return evaluate(run, node.values[index], scope)
        sides: list[Callable[[Value], Value]] = [lambda _: from_part(index + 1), lambda same: same]
        if_true, if_false = sides if isinstance(node.op, ast.And) else sides[::-1]
        return guards.branch(run, node.values[index], scope, if_true, if_false)

    return from_part(0)


def _conditional(run: Run, node: ast.IfExp, scope: Scope) -> Value:
    return guards.branch(
        run,
        node.test,
        scope,
        lambda _: evaluate(run, node.body, scope),
        lambda _: evaluate(run, node.orelse, scope),
    )


def _unary(run: Run, node: ast.UnaryOp, scope: Scope) -> Value:
    value = evaluate(run, node.operand, scope)
    if isinstance(node.op, ast.Not):
        return guards.negated(value)
    if isinstance(node.op, ast.USub) and isinstance(value, Const) and type(value.value) is int:
        return Const(-value.value, value.dated)
    return vague_from(value)


def _compare(run: Run, node: ast.Compare, scope: Scope) -> Value:
    values = [evaluate(run, part, scope) for part in (node.left, *node.comparators)]
    answers = [
        guards.compare(run, type(kind), left, right)
        for kind, left, right in zip(node.ops, values, values[1:], strict=False)
    ]
    answer = answers[0] if len(answers) == 1 else containers.all_of(Items(tuple(answers)))
    return DOUBTFUL if UNKNOWN in atoms(answer) and guards.is_on_version(node) else answer


def _binary(run: Run, node: ast.BinOp, scope: Scope) -> Value:
    left, right = evaluate(run, node.left, scope), evaluate(run, node.right, scope)
    return containers.combine(run, left, node.op, right)


def _formatted(run: Run, node: ast.JoinedStr, scope: Scope) -> Value:
    nodes = [part.value if isinstance(part, ast.FormattedValue) else part for part in node.values]
    parts = [evaluate(run, part, scope) for part in nodes]
    try:
        text = "".join(str(plain(part)) for part in parts)
    except LookupError:
        return vague_from(*parts)
    return Const(text[: containers.MAX_TEXT], any(map(is_dated, parts)))


def _subscript(run: Run, node: ast.Subscript, scope: Scope) -> Value:
    owner = evaluate(run, node.value, scope)
    if isinstance(node.slice, ast.Slice):
        bounds = (node.slice.lower, node.slice.upper, node.slice.step)
        return containers.sliced(owner, [evaluate(run, b, scope) if b else NONE for b in bounds])
    key = evaluate(run, node.slice, scope)
    return mapped(owner, lambda atom: containers.item(run, atom, key))


def _lambda(run: Run, node: ast.Lambda, scope: Scope) -> Value:
    names = [*parameters_of(node.args), *filter(None, (node.args.vararg, node.args.kwarg))]
    slots = Slots({parameter.arg: UNKNOWN for parameter in names})
    inner = Scope(scope.module, slots, scope, scope.function, scope.receiver)
    if not scope.module.dated:
        run.store.fork((SURELY, lambda: evaluate(run, node.body, inner)), (SURELY, lambda: NONE))
    return UNKNOWN


def _walrus(run: Run, node: ast.NamedExpr, scope: Scope) -> Value:
    value = evaluate(run, node.value, scope)
    statements.assign(run, node.target, value, scope)
    return value


def _yield(run: Run, node: ast.Yield, scope: Scope) -> Value:
    run.flow.yields.append(evaluate(run, node.value, scope) if node.value else NONE)
    return UNKNOWN


def _yield_from(run: Run, node: ast.YieldFrom, scope: Scope) -> Value:
    run.flow.yields += containers.items_of(run, evaluate(run, node.value, scope)).items or [UNKNOWN]
    return UNKNOWN


HANDLERS: dict[type[ast.expr], Callable[[Run, Any, Scope], Value]] = {
    ast.Constant: lambda run, node, scope: Const(node.value),
    ast.Name: _name,
    ast.Attribute: _attribute,
    ast.Call: calls.evaluate,
    ast.List: _sequence,
    ast.Tuple: _sequence,
    ast.Set: _sequence,
    ast.Dict: _dict,
    ast.ListComp: _comprehension,
    ast.SetComp: _comprehension,
    ast.GeneratorExp: _comprehension,
    ast.DictComp: _comprehension,
    ast.BoolOp: _boolean,
    ast.IfExp: _conditional,
    ast.UnaryOp: _unary,
    ast.Compare: _compare,
    ast.BinOp: _binary,
    ast.JoinedStr: _formatted,
    ast.Subscript: _subscript,
    ast.Lambda: _lambda,
    ast.NamedExpr: _walrus,
    ast.Await: lambda run, node, scope: evaluate(run, node.value, scope),
    ast.Yield: _yield,
    ast.YieldFrom: _yield_from,
}
