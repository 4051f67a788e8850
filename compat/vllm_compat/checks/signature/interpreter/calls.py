"""Calls: gather the arguments, and check them against whatever is called."""

import ast
import dataclasses

from ..domain.definitions import Bound, Class, Function, Instance, Scope
from ..domain.faults import Break, Failed
from ..domain.outlines import last_name
from ..domain.parameters import Arguments, Partial
from ..domain.values import (
    ABSENT,
    NONE,
    OTHERS,
    SURELY,
    UNKNOWN,
    Choice,
    Const,
    External,
    Items,
    Method,
    Table,
    Value,
    Wrapped,
    allowed,
    atoms,
    chances,
    choice,
    is_dated,
    options,
    plain,
    vague_from,
)
from ..rules import fitting, overrides
from ..semantics import alternatives, classes, constructors, containers, hints, questions
from ..semantics.run import Run
from . import attributes, functions, statements

# They call one of their arguments with the rest: how many come before it.
RUNNERS = {"to_thread": 0, "run_in_executor": 1}


def evaluate(run: Run, node: ast.Call, scope: Scope) -> Value:
    callee = run.evaluate(node.func, scope)
    arguments = gather(run, node, scope)
    if callee is UNKNOWN and last_name(node) not in RUNNERS:
        return unknown_call(run, callee, arguments)
    if isinstance(node.func, ast.Attribute):
        if _change_list(run, callee, node.func, arguments, scope):
            return UNKNOWN
    if last_name(node) in RUNNERS and not isinstance(callee, (Function, Bound)):
        skipped = RUNNERS[last_name(node)]
        if len(arguments.positional) > skipped:
            callee, *arguments.positional = arguments.positional[skipped:]
            run.settle(call(run, callee, arguments, node, scope), node, scope)
            return UNKNOWN
    return run.settle(call(run, callee, arguments, node, scope), node, scope)


def _change_list(
    run: Run, callee: Value, method: ast.Attribute, arguments: Arguments, scope: Scope
) -> bool:
    """Follow a method that changes a list, by assigning the list anew. Return whether it was one."""
    changed = []
    for atom, conditions in options(callee):
        if not (isinstance(atom, Method) and isinstance(atom.receiver, Items)):
            return False
        if not (items := containers.changed_list(run, atom.receiver, atom.name, arguments)):
            return False
        changed.append((items, conditions))
    if isinstance(method.value, (ast.Name, ast.Attribute)):
        statements.assign(run, method.value, choice(changed), scope)
    return True


def _note_switch(run: Run, name: str, value: Value) -> None:
    if isinstance(value, (Const, Choice)) and is_dated(value) and chances(value)[0] < SURELY:
        run.flow.record.switched_off.add(name.lstrip("_"))


def gather(run: Run, node: ast.Call, scope: Scope) -> Arguments:
    arguments = Arguments()
    for argument in node.args:
        if isinstance(argument, ast.Starred):
            spread = run.evaluate(argument.value, scope)
            if isinstance(spread, Items) and spread.closed and not arguments.more_positional:
                if not any(ABSENT in atoms(item) for item in spread.items):
                    arguments.positional += spread.items
                    continue
            arguments.more_positional = True
        else:
            value = run.evaluate(argument, scope)
            if value is not UNKNOWN:
                _note_switch(run, last_name(argument), value)
            arguments.positional += [] if arguments.more_positional else [value]
    for keyword in node.keywords:
        value = run.evaluate(keyword.value, scope)
        if keyword.arg:
            _note_switch(run, keyword.arg, value)
            arguments.keywords[keyword.arg] = value
            arguments.written_at[keyword.arg] = scope.module.path, keyword.lineno
            continue
        table = containers.merged(run, value)
        for key, entry in table.entries():
            if isinstance(key, str) and (entry := run.store.visible(entry)) is not ABSENT:
                arguments.keywords.setdefault(key, entry)
        arguments.more_keywords |= OTHERS in table.slots.data
        arguments.written_at = {**table.written_at, **arguments.written_at}
    return arguments


def call(run: Run, callee: Value, arguments: Arguments, node: ast.Call, scope: Scope) -> Value:
    """Return the call's result, which may be `Failed`."""

    def attempt(atom: Value) -> Value:
        known = dict(next(when for option, when in options(callee) if option is atom))
        keywords = {name: allowed(value, known) for name, value in arguments.keywords.items()}
        fitted = {name: value for name, value in keywords.items() if value is not ABSENT}
        return _call(run, atom, dataclasses.replace(arguments, keywords=fitted), node, scope)

    if not isinstance(callee, Choice):
        return _call(run, callee, arguments, node, scope)
    return alternatives.each(run, callee, scope, attempt)


def _call(run: Run, callee: Value, arguments: Arguments, node: ast.Call, scope: Scope) -> Value:
    if isinstance(callee, Const) and callee.instead_of and isinstance(node.func, ast.Name):
        text = "'NoneType' object is not callable"
        return Failed([dataclasses.replace(callee.instead_of, exception="TypeError", text=text)])
    if isinstance(callee, Method):
        place = scope.module.path, node.lineno
        return containers.call_method(run, callee.receiver, callee.name, arguments, place)
    if isinstance(callee, External):
        return run.call_library(callee.name, arguments, node, scope)
    if isinstance(callee, Partial):
        first = callee.arguments
        joined = Arguments(
            first.positional + ([] if first.more_positional else arguments.positional),
            first.keywords | arguments.keywords,
            first.more_positional or arguments.more_positional,
            first.more_keywords or arguments.more_keywords,
            first.written_at | arguments.written_at,
        )
        return call(run, callee.function, joined, node, scope)
    if isinstance(callee, Class):
        return _construct(run, callee, arguments, node)
    if isinstance(callee, Bound):
        return _invoke(run, callee.function, callee.receiver, arguments)
    if isinstance(callee, Function):
        return _invoke(run, callee, None, arguments)
    if isinstance(callee, Instance):
        if isinstance(method := attributes.lookup(run, callee, "__call__"), Bound):
            return _invoke(run, method.function, callee, arguments)
    return unknown_call(run, callee, arguments)


def unknown_call(run: Run, callee: Value, arguments: Arguments) -> Value:
    run.flow.risks += 1
    result = vague_from(callee, *arguments.values())
    if is_dated(result):
        # Given a dict and a part of the release, it may well fit the one to the other.
        for table in (value for value in arguments.positional if isinstance(value, Table)):
            containers.lose_track(run, table)
    return result


def _unless_replaced(run: Run, callee: Class | Function, faults: list[Break]) -> list[Break]:
    # Where the client has made the replacement on this path, this is the original that it kept.
    if faults and run.project.replaces(callee) and not run.flow.patched.data:
        is_kept = run.flow.record.scope.parent is not None
        return faults if is_kept else [dataclasses.replace(f, undecided=True) for f in faults]
    return faults


def _with_faults(faults: list[Break], value: Value) -> Value:
    return Failed(faults, value) if faults else value


def _invoke(run: Run, function: Function, receiver: Value | None, arguments: Arguments) -> Value:
    if function.dated:
        faults = questions.misfits(
            run,
            (function, receiver),
            arguments,
            lambda run: fitting.of_function(run, function, receiver, arguments),
        )
        faults = _unless_replaced(run, function, faults)
        run.flow.risks += not faults
        key = "returns", function, receiver
        return _with_faults(faults, run.consult(key, lambda r: _returned(r, function, receiver)))
    if faults := overrides.of_internal_call(run, function, receiver, arguments):
        return Failed(faults)
    if function.decorators - constructors.KEEP_THE_SIGNATURE:
        if constructors.signature(run, function) is None:
            functions.note_unfollowed(run, function, arguments)
            return unknown_call(run, function, arguments)
    return functions.call(run, function, receiver, arguments)


def _returned(run: Run, function: Function, receiver: Value | None) -> Value:
    scope = Scope(function.module, receiver=receiver)
    if function.node.returns is None and isinstance(receiver, Class):
        is_factory = "return cls(" in run.release.source(function)
        return Instance(receiver, exact=True) if is_factory else UNKNOWN
    if function.node.name.startswith(("is_", "has_")) and "version" in function.node.name:
        return vague_from(function)
    value = hints.declared(run, function.node.returns, scope)
    if any(name.endswith("contextmanager") for name in function.decorators):
        return Wrapped(value.items[0]) if isinstance(value, Items) else UNKNOWN
    if isinstance(receiver, Class) and isinstance(value, Instance):
        if value.cls in classes.lineage(run, receiver).order:
            return Instance(receiver, exact=not classes.is_meant_as_base(run, value.cls))
    return UNKNOWN if value == NONE else value


def _construct(run: Run, cls: Class, arguments: Arguments, node: ast.Call) -> Value:
    def is_typed_dict(run: Run) -> Value:
        return Const("TypedDict" in classes.lineage(run, cls).foreign)

    if plain(run.consult(("is dict", cls), is_typed_dict)):
        keywords = containers.from_keywords(run, arguments)
        return containers.merged(run, *arguments.positional, keywords)
    # `cls(...)` may make a subclass, with a constructor of its own.
    is_exact = cls.dated or last_name(node) != "cls"
    instance = Instance(cls, is_exact, slots=run.store.new())
    run.flow.risks += 1
    if cls.dated and not run.flow.patched.data:
        faults = questions.misfits(
            run, cls, arguments, lambda r: fitting.of_class(r, cls, arguments)
        )
        return _with_faults(_unless_replaced(run, cls, faults), instance)
    family, found = classes.lineage(run, cls), constructors.constructor(run, cls)
    if isinstance(found, Function) and not found.dated:
        if run.project.is_of_interest(found):
            functions.call(run, found, instance, arguments)
        faults = []
    else:
        faults = fitting.of_class(run, cls, arguments) if family.in_release and is_exact else []
    faults = _unless_replaced(run, cls, faults)
    if family.in_release and not cls.dated and is_exact:
        faults += overrides.of_abstract_methods(run, cls)
    return _with_faults(faults, instance)
