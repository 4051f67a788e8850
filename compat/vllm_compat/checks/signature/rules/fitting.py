"""Whether arguments fit something of the release's, and whatever it forwards them to."""

import ast
import dataclasses
import functools
from dataclasses import dataclass

from ..domain.definitions import Bound, Class, Function, Instance, Scope
from ..domain.faults import Break
from ..domain.outlines import FunctionNode, last_name, nodes_in
from ..domain.parameters import Arguments, Mismatch, Signature, mismatches
from ..domain.values import ABSENT, UNKNOWN, Slots, Value, options, true_flags
from ..semantics import classes, constructors
from ..semantics.run import Run

MAX_FORWARDS = 4
HARMLESS_METHODS = ("get", "items", "keys", "values", "setdefault", "update")
MESSAGES = {
    "keyword": "{callee} takes no argument {name}.",
    "twice": "{callee} gets {name} both by position and by keyword.",
    "missing": "{callee} requires the argument {name}, which is not passed.",
    "count": "{callee} takes fewer positional arguments than are passed.",
}


@dataclass(frozen=True)
class Forwarding:
    """What a function does with its `**kwargs`."""

    taken: frozenset[str]
    calls: tuple[ast.Call, ...]
    escapes: bool
    assigned: tuple[str, ...]  # Its local variables.


def of_class(run: Run, cls: Class, arguments: Arguments, depth: int = 0) -> list[Break]:
    found = constructors.constructor(run, cls)
    owner = next((base for base in classes.lineage(run, cls).classes if base.dated), cls)
    if isinstance(found, Function):
        return of_function(run, found, Instance(cls), arguments, depth, owner)
    if found is None or not cls.dated:
        return []
    misfits = mismatches(found, f"{cls.name}.__init__", arguments, bound=1)
    return [_fault(mismatch, found, cls, arguments, bound=1) for mismatch in misfits]


def of_function(
    run: Run,
    function: Function,
    receiver: Value | None,
    arguments: Arguments,
    depth: int = 0,
    made: Class | None = None,
) -> list[Break]:
    signature = constructors.signature(run, function)
    if signature is None or not function.dated:
        return []
    target = made or function
    bound = receiver is not None
    misfits = mismatches(signature, function.name, arguments, bound)
    faults = [_fault(mismatch, signature, target, arguments, bound) for mismatch in misfits]
    is_declaration = "abstractmethod" in function.decorators
    if is_declaration and isinstance(receiver, Instance) and not receiver.exact:
        # An implementation may take more than its interface says.
        return [dataclasses.replace(fault, undecided=True) for fault in faults]
    extra = {k: v for k, v in arguments.keywords.items() if k not in signature.keywords}
    if signature.double_star and extra and depth < MAX_FORWARDS:
        passed = Arguments([], extra, True, True, arguments.written_at)
        for fault in _forwarded(run, function, receiver, passed, depth + 1):
            through = [_address(target), *fault.probe.get("through", [])]
            reason = fault.message.partition(" (")[0].rstrip(".")
            message = f"{reason} (passed on by {target.name})."
            probe = {**fault.probe, "through": through}
            faults.append(dataclasses.replace(fault, message=message, probe=probe))
    return faults


def _forwarded(
    run: Run, function: Function, receiver: Value | None, arguments: Arguments, depth: int
) -> list[Break]:
    node = run.release.whole(function)
    use = _forwarding(node)
    keywords = {k: v for k, v in arguments.keywords.items() if k not in use.taken}
    if use.escapes or not keywords:
        return []
    values = dict.fromkeys([*use.assigned, *(p.arg for p in node.args.args)], UNKNOWN)
    if receiver is not None and node.args.args:
        values[node.args.args[0].arg] = receiver
    scope = Scope(function.module, Slots(values), function=function, receiver=receiver)
    answers: list[list[Break]] = []
    for call in use.calls:
        callee = run.peek(call.func, scope)
        passed = dataclasses.replace(arguments, keywords=keywords)
        if isinstance(callee, Class):
            answers.append(of_class(run, callee, passed, depth))
        elif isinstance(callee, Bound):
            answers.append(of_function(run, callee.function, callee.receiver, passed, depth))
        elif isinstance(callee, Function):
            answers.append(of_function(run, callee, None, passed, depth))
        else:
            return []
    # With several ways on, one that takes the keyword may be the one that is taken.
    return [
        fault
        for fault in (answers[0] if answers else [])
        if all(fault.name in {other.name for other in answer} for answer in answers)
    ]


@functools.lru_cache(maxsize=256)
def _forwarding(function: FunctionNode) -> Forwarding:
    assert function.args.kwarg
    name = function.args.kwarg.arg
    taken, calls, explained, uses = set(), [], set(), []
    for node in nodes_in(function):
        key: ast.expr | None = None
        if isinstance(node, ast.Name) and node.id == name:
            uses.append(node)
        elif isinstance(node, ast.Call):
            for keyword in node.keywords:
                if keyword.arg is None and last_name(keyword.value) == name:
                    calls.append(node)
                    explained.add(keyword.value)
            if isinstance(node.func, ast.Attribute) and last_name(node.func.value) == name:
                if node.func.attr in HARMLESS_METHODS:
                    explained.add(node.func.value)
                elif node.func.attr == "pop" and node.args:
                    key, holder = node.args[0], node.func.value
        elif isinstance(node, ast.Subscript) and last_name(node.value) == name:
            if isinstance(node.ctx, ast.Del):
                key, holder = node.slice, node.value
            else:
                explained.add(node.value)
        elif isinstance(node, ast.Compare):
            explained.update(node.comparators)
        elif isinstance(node, ast.If):
            explained.add(node.test)
        if isinstance(key, ast.Constant):
            taken.add(str(key.value))
            explained.add(holder)
    names = (node for node in nodes_in(function) if isinstance(node, ast.Name))
    assigned = tuple(node.id for node in names if isinstance(node.ctx, ast.Store))
    return Forwarding(frozenset(taken), tuple(calls), not explained.issuperset(uses), assigned)


def _address(target: Class | Function) -> list[str]:
    return [target.module.name, target.name]


def _fault(
    mismatch: Mismatch,
    signature: Signature,
    target: Class | Function,
    arguments: Arguments,
    bound: int,
) -> Break:
    exception, text = "TypeError", mismatch.text
    if signature.style == "pydantic":
        exception, text = "ValidationError", f"1 validation error for {target.name}"
    is_method = isinstance(target, Function) and "classmethod" not in target.decorators
    probe = {
        "kind": "call",
        "target": _address(target),
        "problem": mismatch.kind,
        "name": mismatch.name,
        "positional": len(arguments.positional) + (bound if is_method else 0),
        "keywords": list(arguments.keywords),
    }
    given = arguments.keywords.get(mismatch.name, ABSENT)
    passed = [when for atom, when in options(given) if atom is not ABSENT]
    unused = (name for name in signature.keywords if name not in arguments.keywords)
    return Break(
        "call",
        mismatch.name or target.node.name,
        exception,
        text,
        MESSAGES[mismatch.kind].format(callee=target.name, name=mismatch.name),
        probe,
        mismatch.undecided,
        mismatch.certain,
        written_at=arguments.written_at.get(mismatch.name),
        flags=true_flags(frozenset.intersection(*passed)) if passed else frozenset(),
        neighbours=tuple(unused) if mismatch.kind == "keyword" else (),
    )
