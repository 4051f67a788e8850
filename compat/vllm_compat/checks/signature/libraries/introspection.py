"""`hasattr`, `inspect`, `mock.patch` and the like, applied to the release."""

from collections.abc import Callable
from typing import Any

from ..domain.definitions import Bound, Class, Function, Instance, Module
from ..domain.faults import Failed
from ..domain.parameters import Signature
from ..domain.values import (
    ABSENT,
    DOUBTFUL,
    NONE,
    UNKNOWN,
    Const,
    External,
    Items,
    Reflection,
    Table,
    Value,
    atoms,
    either,
    is_dated,
    lift,
    present,
    text_of,
)
from ..interpreter import attributes
from ..rules import patches
from ..semantics import classes, constructors, modules
from ..semantics.run import Run
from ..source.carriers import is_vllm
from .invocation import Call


def _hasattr(call: Call) -> Value:
    if (name := text_of(call[1])) is None:
        return call.vague
    return call.each(lambda atom: attributes.exists(call.run, atom, name))


def _getattr(call: Call) -> Value:
    if (name := text_of(call[1])) is None:
        return call.vague
    if len(call.arguments.positional) < 3:
        return attributes.read(call.run, call[0], name, call.scope)

    def or_default(atom: Value) -> Value:
        answer = attributes.exists(call.run, atom, name)
        if not isinstance(answer, Const):
            is_ours = is_dated(atom.cls if isinstance(atom, Instance) else atom)
            found = DOUBTFUL if is_ours else attributes.lookup(call.run, atom, name)
            return either([UNKNOWN if found is ABSENT else found, call[2]])
        if not answer.value:
            default = call[2]
            return Const(default.value, answer.dated) if isinstance(default, Const) else default
        return present(either([attributes.lookup(call.run, atom, name), ABSENT]))

    return call.each(or_default)


def _setattr(call: Call) -> Value:
    if name := text_of(call[1]):
        attributes.write(call.run, call[0], name, call[2])
    return NONE


def _patch(call: Call) -> Value:
    """Follow `mock.patch.object`, which needs the attribute to be there."""
    if (name := text_of(call[1])) is None or "create" in call.arguments.keywords:
        return UNKNOWN
    found = attributes.read(call.run, call[0], name, call.scope)
    for owner in atoms(call[0]):
        if isinstance(owner, (Module, Class)) and owner.dated:
            patches.check(call.run, owner, name, call.arguments.get(2, "new"))
    return Failed(found.faults) if isinstance(found, Failed) else UNKNOWN


def _patch_by_name(call: Call) -> Value:
    """Follow `mock.patch("vllm.module.name", new)`."""
    path = text_of(call[0])
    if not (path and is_vllm(path) and "." in path) or "create" in call.arguments.keywords:
        return UNKNOWN
    found = modules.import_module(call.run, "vllm", call.scope.module)
    for name in path.split(".")[1:]:
        owner, found = found, attributes.read(call.run, found, name, call.scope)
        if isinstance(found, Failed):
            return found
    if isinstance(owner, (Module, Class)):
        patches.check(call.run, owner, name, call.arguments.get(1, "new"))
    return UNKNOWN


def _signature_of(run: Run, atom: Value) -> tuple[Signature | None, int]:
    """Return the signature, and the number of leading parameters that `inspect` leaves out."""
    if isinstance(atom, Reflection) and "constructor of" in atom.attributes:
        signature, _ = _signature_of(run, atom.attributes["constructor of"])
        return (signature if signature and signature.style == "python" else None), 0
    if isinstance(atom, Class):
        found = constructors.constructor(run, atom)
        return (constructors.signature(run, found) if isinstance(found, Function) else found), 1
    function = atom.function if isinstance(atom, Bound) else atom
    if isinstance(function, Function):
        return constructors.signature(run, function), function is not atom
    return None, 0


def _signature(call: Call) -> Value:
    def describe(atom: Value) -> Value:
        signature, skipped = _signature_of(call.run, atom)
        if signature is None:
            return DOUBTFUL
        positional = signature.positional[skipped:]
        stars = [] if signature.style == "pydantic" else [signature.star, signature.double_star]
        names = [*positional, *signature.keyword_only, *filter(None, stars)]
        kinds = {signature.star: "VAR_POSITIONAL", signature.double_star: "VAR_KEYWORD"}
        kinds |= dict.fromkeys(signature.keyword_only, "KEYWORD_ONLY")
        parameters: dict[Any, Value] = {
            name: _parameter(name, kinds.get(name, "POSITIONAL_OR_KEYWORD")) for name in names
        }
        return Reflection(
            {
                "parameters": Table(call.run.store.new(parameters), dated=True),
                "args": lift(signature.positional, dated=True),
                "kwonlyargs": lift(signature.keyword_only, dated=True),
                "varkw": Const(signature.double_star, dated=True),
            }
        )

    return call.each(describe)


def _parameter(name: str, kind: str) -> Reflection:
    return Reflection({"name": Const(name, True), "kind": External(f"inspect.Parameter.{kind}")})


def _fields(call: Call) -> Value:
    def describe(atom: Value) -> Value:
        cls = atom.cls if isinstance(atom, Instance) else atom
        if not (isinstance(cls, Class) and classes.lineage(call.run, cls).in_release):
            return DOUBTFUL
        fields = constructors.fields(call.run, cls)
        each = (
            Reflection({"name": Const(n, True), "init": Const(f[2], True)})
            for n, f in fields.items()
        )
        return Items(tuple(each), dated=True) if fields else DOUBTFUL

    return call.each(describe)


def _dir(call: Call) -> Value:
    target = call[0]
    if isinstance(target, Module) and target.dated:
        outline = call.run.release.outline(target)
        if not {"*", "__getattr__"} & set(outline["names"]):
            return lift(list(outline["names"]), dated=True)
    return DOUBTFUL


MODELS: dict[str, Callable[[Call], Value]] = {
    "hasattr": _hasattr,
    "getattr": _getattr,
    "setattr": _setattr,
    "unittest.mock.patch.object": _patch,
    "unittest.mock.patch": _patch_by_name,
    "inspect.signature": _signature,
    "inspect.getfullargspec": _signature,
    "dataclasses.fields": _fields,
    "msgspec.structs.fields": _fields,
    "dir": _dir,
}
