"""Run the client's own functions: once with unknown arguments, and again where they matter."""

import ast
import functools

from ..domain.definitions import Bound, Class, Function, Instance, Module, Scope
from ..domain.outlines import FunctionNode, last_name, nodes_in, parameters_of
from ..domain.parameters import Arguments, Partial, signature_of
from ..domain.store import PathEnd
from ..domain.values import (
    ABSENT,
    DOUBT,
    DOUBTFUL,
    FALSE,
    MAYBE,
    NEVER,
    NONE,
    OTHERS,
    TRUE,
    UNKNOWN,
    Const,
    Items,
    Table,
    Value,
    Variables,
    Wrapped,
    as_dated,
    atoms,
    either,
    is_dated,
    text_of,
    vague_from,
)
from ..semantics import classes, containers, hints, marks
from ..semantics.run import Record, Run, Target
from ..source.carriers import is_vllm
from . import statements

MAX_DEPTH = 5
SHORT_LINES = 60
DICT_METHODS = ("pop", "update", "setdefault", "items", "keys", "copy", "clear")


def record_of(run: Run, function: Function) -> Record:
    def execute() -> Record:
        scope = Scope(function.module, parent=function.closure, function=function)
        with run.apart(scope, quiet=False) as record:
            run.running[function], record.reads_before = record, run.reads
            try:
                if (chance := marks.chance_to_run(run, function)) == NEVER:
                    raise PathEnd
                if chance == MAYBE:
                    run.store.doubt()
                _bind_unknown(run, function, scope)
                record.result = _body(run, function, function.node, scope)
            except PathEnd:
                record.result = None
            finally:
                del run.running[function]
                record.met_doubt = run.store.met_doubt
        return record

    if function in run.running:
        if run.reads > run.running[function].reads_before:
            run.pin()
        return run.running[function]
    return run.remember(function, execute, Record(Scope(function.module)), dated=False)


def result_of(run: Run, function: Function) -> Value | None:
    """Return what it returns for unknown arguments, or None if it always raises."""
    return run.rely_on((function, None), lambda run: record_of(run, function).result)


def left_in(run: Run, method: Function, name: str) -> Value:
    """Return what `method` leaves in `self.name`."""

    def ask(run: Run) -> Value:
        receiver = record_of(run, method).scope.receiver
        slots = receiver.slots if isinstance(receiver, Instance) else None
        return slots.data.get(name, ABSENT) if slots else ABSENT

    return run.rely_on((method, name), ask)


def _bind_unknown(run: Run, function: Function, scope: Scope) -> None:
    node, outer = function.node.args, function.closure or Scope(function.module)
    values = {p.arg: _parameter(run, p, outer) for p in parameters_of(node)}
    if function.owner and values and "staticmethod" not in function.decorators:
        on_class = "classmethod" in function.decorators or function.node.name == "__new__"
        receiver = function.owner if on_class else Instance(function.owner, slots=run.store.new())
        scope.receiver = values[next(iter(values))] = receiver
    if node.vararg:
        values[node.vararg.arg] = UNKNOWN
    if node.kwarg:
        values[node.kwarg.arg] = Table(run.store.new({OTHERS: UNKNOWN}))
    scope.slots = run.store.new(dict(values), Variables)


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
    if _is_inlined(run, function, receiver, arguments):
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
        if (result := result_of(run, function)) is not None:
            result = containers.copied(run, result)  # Each call makes new dicts.
    if result is None:
        if run.touches > before:
            raise run.store.leave()
        # An abstract method, most likely.
        return hints.declared(run, function.node.returns, Scope(function.module))
    if _asks_for_vllm(function, arguments) and run.touches == before:
        # We lost track of the name inside it, but every release that we read is installed.
        if set(atoms(result)) <= {TRUE, FALSE, UNKNOWN}:
            run.pin()
            return Const(True, dated=True)
    return as_dated(result) if run.touches > before else result


def _asks_for_vllm(function: Function, arguments: Arguments) -> bool:
    name = function.node.name
    is_question = name.lstrip("_").startswith("is_") and name.endswith(("available", "installed"))
    return is_question and list(map(text_of, arguments.values())) == ["vllm"]


def property_value(run: Run, function: Function, receiver: Instance) -> Value:
    if function.dated:
        scope = Scope(function.module, receiver=receiver)
        return hints.instance_of(run, function.node.returns, scope)
    return call(run, function, None, Arguments())


@functools.lru_cache(maxsize=2**12)
def _removes_keys(function: Function) -> bool:
    nodes = nodes_in(function.node)
    return any(isinstance(n, ast.Delete) or getattr(n, "attr", "") == "pop" for n in nodes)


def _may_matter(run: Run, function: Function) -> bool:
    if run.project.is_of_interest(function):
        return True

    def builds_dict() -> bool:
        nodes = nodes_in(function.node)
        return any(isinstance(n, ast.Dict) or getattr(n, "id", "") == "dict" for n in nodes)

    if _is_short(function) and function.module in run.project.checked:
        return True
    return _is_short(function) and run.remember(("dict", function), builds_dict, False, False)


def _is_short(function: Function) -> bool:
    return function.lines[1] - function.lines[0] < SHORT_LINES


def _forget_fields(run: Run, receiver: Value | None) -> None:
    """Put the receiver's fields in doubt, since a method that we did not follow may have set them."""
    if isinstance(receiver, Instance) and receiver.slots:
        bodies = [cls.body["fields"] for cls in classes.lineage(run, receiver.cls).classes]
        for name in list(receiver.slots.data):
            if len({setter for fields in bodies for setter, _ in fields.get(name, ())}) > 1:
                run.store.write(receiver.slots, name, either([receiver.slots.data[name], ABSENT]))


def _is_inlined(run: Run, function: Function, receiver: Value | None, arguments: Arguments) -> bool:
    flow = run.flow
    if function in flow.inlined or function is flow.record.scope.function:
        return False
    if len(flow.inlined) >= MAX_DEPTH or flow.steps > 2 * statements.MAX_STEPS:
        note_unfollowed(run, function, arguments)
        return False
    given = arguments.atoms()
    if any(map(_is_telling, given)) or function.closure:
        return True
    if not _may_matter(run, function):
        return False
    if isinstance(receiver, Instance) and receiver.slots:
        read, filled = fields_used(function.node)
        held = (receiver.slots.data.get(name, UNKNOWN) for name in read if receiver.exact)
        if (filled and _is_short(function)) or any(map(_is_telling, held)):
            return True
    if _is_given_keys(function, arguments) and _handles_keys(function.node):
        return True
    has_literal = any(type(atom) in (Const, Items) for atom in given)
    if given and not (flow.attempts or signature_of(function.node.args).optional or has_literal):
        return False
    key = function, "needs arguments"
    return run.rely_on(key, lambda run: Const(_needs_arguments(run, function))) == TRUE


def note_unfollowed(run: Run, function: Function, arguments: Arguments) -> None:
    """Count the call as undecided, if it hands on a part of vLLM or keywords that may be meant for it."""
    has_keys = _is_given_keys(function, arguments) and run.project.is_of_interest(function)
    if has_keys or any(map(_is_telling, arguments.atoms())):
        run.give_up(function.name, next(iter(arguments.written_at.values()), None))


def _is_given_keys(function: Function, arguments: Arguments) -> bool:
    """Return whether it gets a dict with known keys, or keywords for its `**kwargs`."""
    named = signature_of(function.node.args)
    has_extra = bool(named.double_star and set(arguments.keywords) - set(named.keywords))
    return has_extra or any(isinstance(a, Table) and a.entries() for a in arguments.atoms())


@functools.lru_cache(maxsize=2**12)
def fields_used(method: FunctionNode) -> tuple[set[str], bool]:
    """Return the attributes of `self` that it names, and whether it sets a named key in one."""
    nodes = nodes_in(method)
    of_self = {n for n in nodes if isinstance(n, ast.Attribute) and last_name(n.value) == "self"}
    filled = any(
        isinstance(node, ast.Subscript)
        and not isinstance(node.ctx, ast.Load)
        and isinstance(node.slice, ast.Constant)
        and node.value in of_self
        for node in nodes
    )
    return {node.attr for node in of_self}, filled


def _needs_arguments(run: Run, function: Function) -> bool:
    """Return whether knowing its arguments, or the handlers around it, could change the answer."""
    record = record_of(run, function)
    results = atoms(record.result) if record.result else []
    is_open = any(atom == DOUBTFUL or isinstance(atom, Table) for atom in results)
    return _is_short(function) and (is_open or record.met_doubt or bool(record.faults))


@functools.lru_cache(maxsize=2**12)
def _handles_keys(function: FunctionNode) -> bool:
    """Return whether it spreads, changes, keeps or hands on a dict that it is given."""
    names = {p.arg for p in (*parameters_of(function.args), function.args.kwarg) if p} - {"self"}
    for node in nodes_in(function):
        if isinstance(node, ast.keyword) and node.arg is None:
            return True
        is_change = isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load)
        is_change |= isinstance(node, ast.Attribute) and node.attr in DICT_METHODS
        if is_change or isinstance(node, (ast.Return, ast.Assign)):
            if getattr(getattr(node, "value", None), "id", None) in names:
                return True
    return False


def _is_telling(atom: Value) -> bool:
    """Return whether it comes from the release, or names it."""
    if isinstance(atom, Const):
        return atom.dated or (isinstance(atom.value, str) and is_vllm(atom.value))
    if isinstance(atom, Instance):
        return atom.cls.dated
    if isinstance(atom, (Bound, Partial)):
        return _is_telling(atom.function)
    return isinstance(atom, (Class, Function, Module, Table, Items)) and is_dated(atom)


def inline(run: Run, function: Function, receiver: Value | None, arguments: Arguments) -> Value:
    node = run.release.whole(function) if function.dated else function.node
    scope = Scope(
        function.module, run.store.new(kind=Variables), function.closure, function, receiver
    )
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
    by_name = zip(signature.keyword_only, node.args.kw_defaults, strict=True)
    defaults |= {name: default for name, default in by_name if default}
    values.update(zip(signature.positional, given, strict=False))
    for parameter in parameters_of(node.args):
        value = values.get(parameter.arg) or arguments.keywords.get(parameter.arg, ABSENT)
        if ABSENT in atoms(value):
            fallback: Value = UNKNOWN
            is_open = arguments.more_keywords or arguments.more_positional
            if parameter.arg in defaults and not is_open:
                fallback = run.peek(defaults[parameter.arg], outer)
            value = containers.or_else(value, fallback)
        if parameter.annotation and not scope.module.dated and value != NONE:
            if isinstance(atoms(value)[0], Instance):
                declared = hints.declared(run, parameter.annotation, outer)
                _note_wrong_annotation(run, node, declared, value)
            value = hints.refined(run, value, parameter.annotation, outer)
        values[parameter.arg] = value
    if signature.star:
        rest = tuple(given[len(signature.positional) :])
        values[signature.star] = Items(rest, closed=not arguments.more_positional)
    if signature.double_star:
        extra = [name for name in arguments.keywords if name not in signature.keywords]
        values[signature.double_star] = containers.from_keywords(run, arguments, extra)


def _note_wrong_annotation(run: Run, node: FunctionNode, declared: Value, given: Value) -> None:
    """Record that a caller passes another class than the annotation names, which then does not count."""
    passed = [atom.cls for atom in atoms(given) if isinstance(atom, Instance)]
    for atom in atoms(declared):
        if isinstance(atom, Instance) and atom.cls not in passed:
            run.flow.record.misdeclared.add((node, atom.cls.name))
