"""Branches: which sides a release allows, and what each side may take for granted."""

import ast
import functools
import operator
import re
from collections.abc import Callable
from typing import Any

from ..domain.definitions import Class, Instance, Scope
from ..domain.outlines import flattened, last_name, nodes_in
from ..domain.values import (
    ABSENT,
    FALSE,
    IN_DOUBT,
    MAYBE,
    NEVER,
    NONE,
    OTHERS,
    SURELY,
    TRUE,
    UNKNOWN,
    UNKNOWN_BUT,
    Choice,
    Const,
    External,
    Items,
    Slots,
    Table,
    Unknown,
    Value,
    as_dated,
    atoms,
    boolean,
    chances,
    choice,
    is_dated,
    options,
    plain,
    presence,
    text_of,
    truth_of,
    vague_from,
)
from ..source.project import MENTION
from . import classes, questions
from .run import Run

COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, container: item in container,
    ast.Is: lambda left, right: left is right or (type(left) is type(right) and left == right),
}
NEGATED: dict[type[ast.cmpop], type[ast.cmpop]] = {
    ast.NotIn: ast.In,
    ast.IsNot: ast.Is,
    ast.NotEq: ast.Eq,
}
ABOUT_A_VERSION = re.compile(r"version|(^|_)ver($|_)|vllm_?v?\d|vllm_(ge|gt|le|lt)", re.IGNORECASE)
OTHER_PACKAGES = re.compile(r"\bsys\b|python|torch|transformers|peft|cuda|model", re.IGNORECASE)


def branch(
    run: Run,
    test: ast.expr,
    scope: Scope,
    if_true: Callable[[Value], Value],
    if_false: Callable[[Value], Value],
) -> Value:
    evaluate = questions.version_test if is_on_version(test) else type(run).evaluate
    value = evaluate(run, test, scope)
    true, false = chances(value)
    if any(isinstance(atom, (Unknown, External)) for atom in atoms(value)) and is_on_version(test):
        # A version that reached here by a way we could not follow is no setting of the user's.
        true, false = min(true, MAYBE), min(false, MAYBE)

    def enter(truth: bool, take: Callable[[Value], Value]) -> Value:
        if (true and false) or (_is_flag(test) and not is_dated(value)):
            assume(run, test, truth, scope)
        if true and false and isinstance(value, Choice):
            # Whatever made the test come out this way holds too.
            causes = [when for atom, when in value.options if _allows(atom, truth)]
            for key, fact in frozenset.intersection(*causes) - IN_DOUBT:
                run.store.write(run.store.path, key, fact)
        flow, is_decided = run.flow, not (true and false) and is_dated(value)
        flow.decided += is_decided
        try:
            return take(_where(value, truth))
        finally:
            flow.decided -= is_decided

    sides = (true, lambda: enter(True, if_true)), (false, lambda: enter(False, if_false))
    return run.store.fork(*sides)


@functools.lru_cache(maxsize=2**16)
def is_on_version(test: ast.expr) -> bool:
    names = {last_name(node) for node in nodes_in(test)}
    words = " ".join([*names, *(str(n.value) for n in nodes_in(test) if type(n) is ast.Constant)])
    if isinstance(test, ast.BoolOp) or (OTHER_PACKAGES.search(words) and not MENTION.search(words)):
        return False
    return any(map(ABOUT_A_VERSION.search, names))


def _is_flag(test: ast.expr) -> bool:
    """Return whether the test reads an attribute, which is a condition even where its value is known."""
    return isinstance(test.operand if isinstance(test, ast.UnaryOp) else test, ast.Attribute)


def _where(value: Value, truth: bool) -> Value:
    if value is UNKNOWN:
        return UNKNOWN_BUT[truth]
    return choice(
        (UNKNOWN_BUT[truth] if isinstance(atom, (Unknown, External)) else atom, conditions)
        for atom, conditions in options(value)
        if _allows(atom, truth)
    )


@functools.lru_cache(maxsize=2**16)
def subject(node: ast.expr) -> str:
    """Return the name of the setting that is tested. `self.args.x` and `x` are taken for one."""
    is_named = isinstance(node, (ast.Name, ast.Attribute))
    return last_name(node).lstrip("_") if is_named else ast.unparse(node)


@functools.lru_cache(maxsize=2**12)
def subjects_in(function: ast.AST) -> set[str]:
    tests = (node.test for node in nodes_in(function) if isinstance(node, (ast.If, ast.IfExp)))
    return {
        subject(node) for test in tests for node in nodes_in(test) if isinstance(node, ast.expr)
    }


def assume(run: Run, test: ast.expr, truth: bool, scope: Scope) -> None:
    note = functools.partial(run.store.write, run.store.path)
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        assume(run, test.operand, not truth, scope)
    elif isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == truth:
        for part in test.values:
            assume(run, part, truth, scope)
    elif isinstance(test, ast.Compare) and len(test.ops) == 1:
        kind, right = type(test.ops[0]), test.comparators[0]
        truth, kind = (not truth, NEGATED[kind]) if kind in NEGATED else (truth, kind)
        note((subject(test.left), f"{kind.__name__} {subject(right)}"), Const(truth))
        if kind is ast.Eq and truth:
            note((subject(test.left), "equals"), Const(subject(right)))
        if kind is ast.Is and isinstance(right, ast.Constant) and right.value is None:
            _narrow(run, test.left, scope, lambda atom: _is_none(atom) is not (not truth))
    else:
        note((subject(test), ""), Const(truth))
        if isinstance(test, ast.Call) and len(test.args) == 2:
            _assume_call(run, test, truth, scope)
        else:
            _narrow(run, test, scope, lambda atom: _allows(atom, truth))


def _assume_call(run: Run, call: ast.Call, truth: bool, scope: Scope) -> None:
    target, asked = call.args
    if last_name(call) == "hasattr" and isinstance(asked, ast.Constant):
        name = str(asked.value)
        if truth:
            run.store.write(run.store.path, (name, "hasattr"), TRUE)
        _narrow(run, target, scope, lambda atom: _allows(run.has_attribute(atom, name), truth))
    elif last_name(call) == "isinstance":
        wanted = _peek(run, asked, scope)
        _narrow(run, target, scope, lambda atom: _allows(is_instance(run, atom, wanted), truth))
        if truth:
            answers = [is_instance(run, atom, wanted) for atom in atoms(_peek(run, target, scope))]
            if all(answer == UNKNOWN for answer in answers):
                narrowed = Instance(wanted) if isinstance(wanted, Class) else UNKNOWN
                _rebind(run, target, scope, narrowed)


def _allows(answer: Value, truth: bool) -> bool:
    return truth_of(answer) is not (not truth)


def _is_none(atom: Value) -> bool | None:
    return None if isinstance(atom, (Unknown, External)) else atom == NONE


@functools.lru_cache(maxsize=2**14)
def _has_call(node: ast.expr) -> bool:
    return any(isinstance(part, ast.Call) for part in nodes_in(node))


def _peek(run: Run, node: ast.expr, scope: Scope) -> Value:
    return UNKNOWN if _has_call(node) else run.store.visible(run.peek(node, scope))


def _narrow(run: Run, node: ast.expr, scope: Scope, keep: Callable[[Value], bool]) -> None:
    if isinstance(node, ast.Name) and node.id not in scope.slots.data:
        return
    if isinstance(node, (ast.Name, ast.Attribute)):
        is_local = isinstance(node, ast.Name)
        before = options(scope.slots.data[last_name(node)] if is_local else _peek(run, node, scope))
        if len(kept := [option for option in before if keep(option[0])]) < len(before):
            _rebind(run, node, scope, choice(kept))


def _rebind(run: Run, node: ast.expr, scope: Scope, value: Value) -> None:
    if isinstance(node, ast.Name) and not scope.is_module:
        run.store.write(scope.slots, node.id, value)
    elif isinstance(node, ast.Attribute):
        owners = atoms(_peek(run, node.value, scope))
        if len(owners) == 1 and isinstance(owners[0], Instance) and owners[0].slots:
            run.store.write(owners[0].slots, node.attr, value)
        else:
            run.store.write(scope.slots, ("narrowed", ast.unparse(node)), value)
            run.store.write(scope.slots, ("narrowed", node.attr), TRUE)


def date_flags(run: Run, skipped: list[ast.stmt], scope: Scope) -> None:
    """Mark the flags that the skipped statements would have set as depending on the release."""
    for node, _, _ in flattened(skipped):
        for target in node.targets if isinstance(node, ast.Assign) else ():
            slots: Slots | None = scope.slots if isinstance(target, ast.Name) else None
            if isinstance(target, ast.Attribute) and last_name(target.value) == "self":
                slots = getattr(scope.receiver, "slots", None)
            if slots and (old := slots.data.get(last_name(target))) in (TRUE, FALSE):
                run.store.write(slots, last_name(target), as_dated(old))


def forget(run: Run, name: str) -> None:
    """Forget what was known of `name`, since it has been assigned."""
    path, stale = run.store.path, name.lstrip("_")
    for key in [k for k in path.data if isinstance(k, tuple) and k[0] == stale]:
        run.store.write(path, key, ABSENT)


def is_instance(run: Run, atom: Value, wanted: Value) -> Value:
    if isinstance(wanted, Items):
        answers = [is_instance(run, atom, item) for item in wanted.items]
        return next((answer for answer in (TRUE, UNKNOWN) if answer in answers), FALSE)
    if isinstance(atom, Instance) and isinstance(wanted, (Class, External)):
        return run.consult(("isinstance", atom, wanted), lambda r: _is_instance(r, atom, wanted))
    return _is_instance(run, atom, wanted)


def _is_instance(run: Run, atom: Value, wanted: Value) -> Value:
    if isinstance(atom, Instance) and isinstance(wanted, Class):
        family = classes.lineage(run, atom.cls)
        if wanted in family.order:
            return TRUE
        is_related = atom.cls in classes.lineage(run, wanted).order
        return UNKNOWN if "?" in family.order or (is_related and not atom.exact) else FALSE
    builtin = isinstance(wanted, External) and "." not in wanted.name and wanted.name
    if isinstance(atom, Const) and (builtin or isinstance(wanted, Class)):
        return Const(builtin in [kind.__name__ for kind in type(atom.value).__mro__])
    if isinstance(atom, Table) and (builtin or isinstance(wanted, Class)):
        return Const(builtin == "dict")
    if isinstance(atom, Instance) and builtin and classes.lineage(run, atom.cls).is_complete:
        return UNKNOWN if builtin in ("tuple", "object") else FALSE
    return UNKNOWN


def negated(value: Value) -> Value:
    if isinstance(value, Unknown) and value.truth is None:
        return value
    true, false = chances(value)
    return boolean(false, true, is_dated(value))


def compare(run: Run, kind: type[ast.cmpop], left: Value, right: Value) -> Value:
    if kind in NEGATED:
        return negated(compare(run, NEGATED[kind], left, right))
    return choice(
        (_compare(run, kind, one, other), first | second)
        for one, first in options(left)
        for other, second in options(right)
        if kind in (ast.Eq, ast.Is, ast.In) or NONE not in (one, other)
    )


def _are_names(value: Value) -> bool:
    """Return whether the items are names, which compare as a set, unlike the parts of a version."""
    items = value.items if isinstance(value, Items) else ()
    return bool(items) and all((text_of(item) or "").isidentifier() for item in items)


def _compare(run: Run, kind: type[ast.cmpop], left: Value, right: Value) -> Value:
    dated = is_dated(left) or is_dated(right)
    if kind is ast.In and isinstance(left, Const) and isinstance(right, Table):
        there, missing = presence(run.store.visible(right.slots.data.get(left.value, ABSENT)))
        if missing and (others := right.slots.data.get(OTHERS)):
            there = max(there, MAYBE if is_dated(others) else SURELY)
            missing = min(missing, MAYBE if is_dated(others) else SURELY)
        return boolean(there, missing, dated)
    if kind is ast.In and isinstance(left, Const) and isinstance(right, Items):
        for item in right.items:
            if any(isinstance(a, Const) and a.value == left.value for a in atoms(item)):
                is_only = all(a is ABSENT or a == atoms(item)[0] for a in atoms(item))
                there, missing = presence(item) if is_only else (SURELY, SURELY)
                return boolean(there, missing, dated)
        members = (atom for item in right.items for atom in atoms(item) if atom is not ABSENT)
        if right.closed and all(isinstance(member, Const) for member in members):
            return boolean(NEVER, SURELY, dated)
    if kind in (ast.LtE, ast.GtE, ast.Lt, ast.Gt) and _are_names(left) and _are_names(right):
        part, whole = (left, right) if kind in (ast.LtE, ast.Lt) else (right, left)
        return run.is_subset(part, whole)
    if kind is ast.Is and right == NONE and (answer := _is_none(left)) is not None:
        return Const(answer, dated)
    try:
        return Const(bool(COMPARISONS[kind](plain(left), plain(right))), dated)
    except (LookupError, TypeError, ValueError):
        return vague_from(left, right)
