"""Reading and setting attributes."""

import ast

from ..domain.definitions import Bound, Class, Function, Instance, Module, Scope, Super
from ..domain.faults import Break, Failed
from ..domain.outlines import last_name, parse_statement
from ..domain.values import (
    ABSENT,
    DOUBTFUL,
    NONE,
    UNKNOWN,
    Const,
    External,
    Items,
    Method,
    Reflection,
    Table,
    Value,
    atoms,
    either,
    is_dated,
    lift,
    mapped,
    options,
    present,
    vague_from,
)
from ..rules import patches
from ..semantics import alternatives, classes, constructors, hints, modules
from ..semantics.run import Run
from . import functions, hooks

VERSION_PARTS = ("major", "minor", "micro", "release", "base_version", "public", "is_prerelease")


def read(run: Run, value: Value, name: str, scope: Scope) -> Value:
    """Return `value.name`, which may be `Failed`."""
    if value is UNKNOWN:
        return value
    return alternatives.each(run, value, scope, lambda atom: _read(run, atom, name))


def _read(run: Run, atom: Value, name: str) -> Value:
    found = lookup(run, atom, name)
    if found is not ABSENT:
        return run.store.visible(found)
    if (name, "hasattr") in run.store.path.data:
        return UNKNOWN
    if isinstance(atom, Module):
        text = f"module {atom.name!r} has no attribute {name!r}"
        owner, probe = atom.name, {"module": atom.name, "path": ""}
        neighbours = list(run.release.outline(atom)["names"])
        undecided = modules.is_added_elsewhere(run, name)
    else:
        assert isinstance(atom, (Class, Instance, Super))
        subject = atom.cls if isinstance(atom, Instance) else atom
        cls = subject.after if isinstance(subject, Super) else subject
        family = classes.lineage(run, cls)
        if not family.in_release:
            return UNKNOWN
        nearest = next(base for base in family.classes if base.dated)
        owner, probe = nearest.name, {"module": nearest.module.name, "path": nearest.name}
        neighbours = classes.member_names(run, cls, with_fields=True)
        if isinstance(atom, Class):
            text = f"type object {cls.name!r} has no attribute {name!r}"
            undecided = modules.is_added_elsewhere(run, name)
        elif isinstance(atom, Super):
            text, undecided = f"'super' object has no attribute {name!r}", False
        else:
            text = f"{cls.name!r} object has no attribute {name!r}"
            undecided = name in run.project.stored_attributes or _may_be_richer(run, atom, name)
    message = f"{owner} has no attribute {name}."
    details = {"kind": "attribute", **probe, "name": name, "instance": isinstance(atom, Instance)}
    fault = Break(
        "attribute", name, "AttributeError", text, message, details, undecided,
        neighbours=tuple(neighbours),
    )  # fmt: skip
    return Failed([fault])


def _may_be_richer(run: Run, instance: Instance, name: str) -> bool:
    if run.project.replaces(instance.cls):
        return True
    if instance.exact:
        return False
    if instance.cls.dated:
        return classes.is_meant_as_base(run, instance.cls)
    heirs = classes.heirs(run, instance.cls)
    return "Mixin" in instance.cls.name or any(
        lookup(run, Instance(heir, exact=True), name) is not ABSENT for heir in heirs
    )


def lookup(run: Run, atom: Value, name: str) -> Value:
    """Return the attribute. It is ABSENT only if it is known not to exist."""
    if isinstance(atom, Module):
        return modules.attribute(run, atom, name)
    if isinstance(atom, External):
        return External(f"{atom.name}.{name}")
    if isinstance(atom, Instance):
        if not atom.cls.dated or (atom.slots and name in atom.slots.data):
            return _of_instance(run, atom, name)
        bare = Instance(atom.cls, atom.exact, atom.type_arguments)
        found = run.consult(("member", atom, name), lambda run: _of_instance(run, bare, name))
        return mapped(found, lambda part: _given_back(part, bare, atom))
    if isinstance(atom, Class):
        if atom.dated:
            return run.consult(("member", atom, name), lambda run: _of_class(run, atom, name))
        return _of_class(run, atom, name)
    if isinstance(atom, Super):
        receiver = atom.receiver
        cls = receiver.cls if isinstance(receiver, Instance) else receiver
        cls = cls if isinstance(cls, Class) else atom.after
        if name == "__init__":
            return _inherited_constructor(run, cls, atom)
        found = classes.member(run, cls, name, atom.after)
        if found is ABSENT:
            is_open = classes.has_unlisted_members(run, cls, name, on_instance=False)
            return UNKNOWN if is_open else ABSENT
        return _bound(run, found, receiver)
    if isinstance(atom, Reflection):
        return atom.attributes.get(name, DOUBTFUL)
    if isinstance(atom, Const) and name in VERSION_PARTS and hasattr(atom.value, name):
        return lift(getattr(atom.value, name), atom.dated)
    if isinstance(atom, (Const, Items, Table)):
        return Method(atom, name)
    if isinstance(atom, (Function, Bound)):
        function = atom.function if isinstance(atom, Bound) else atom
        if name == "__code__" and function.dated and not function.decorators:
            names = [a.arg for a in (*function.node.args.args, *function.node.args.kwonlyargs)]
            return Reflection({"co_varnames": lift(names, dated=True)})
        return vague_from(function)
    return vague_from(atom)


def _given_back(found: Value, bare: Instance, whole: Instance) -> Value:
    """Put `whole` back for `bare`, the copy without the client's attributes that the release was given."""
    if isinstance(found, Bound) and found.receiver is bare:
        return Bound(found.function, whole)
    return whole if found is bare else found


def _inherited_constructor(run: Run, cls: Class, parent: Super) -> Value:
    order = classes.lineage(run, cls).order
    following = order[order.index(parent.after) + 1 :] if parent.after in order else ()
    for base in following:
        if isinstance(base, Class):
            found = constructors.constructor(run, base)
            if isinstance(found, Function):
                return Bound(found, parent.receiver)
            if constructors.generator_of(run, base) is not True:
                return base if found and base.dated else UNKNOWN
            if found is None:
                break
        elif base.rpartition(".")[2] not in classes.PLAIN_BASES:
            break
    return UNKNOWN


def _of_class(run: Run, cls: Class, name: str) -> Value:
    family = classes.lineage(run, cls)
    if family.in_release:
        if name == "__annotations__" and cls.body["annotated"]:
            return names_table(run, cls.body["annotated"])
        if name in ("__dataclass_fields__", "__struct_fields__", "model_fields", "_fields"):
            if fields := constructors.fields(run, cls):
                return names_table(run, list(fields))
        if name == "__init__" and not isinstance(constructors.constructor(run, cls), Function):
            return Reflection({"constructor of": cls})
    found = classes.member(run, cls, name)
    if found is ABSENT:
        is_open = classes.has_unlisted_members(run, cls, name, on_instance=False)
        return vague_from(cls) if is_open else ABSENT
    if family.foreign & {"Enum", "IntEnum"} and not isinstance(found, Function):
        return UNKNOWN
    return _bound(run, found, cls)


def names_table(run: Run, names: list[str]) -> Table:
    return Table(run.store.new(dict.fromkeys(names, DOUBTFUL)), dated=True)


def _of_instance(run: Run, instance: Instance, name: str) -> Value:
    if instance.slots and ABSENT not in atoms(stored := instance.slots.data.get(name, ABSENT)):
        return stored
    if name == "__class__":
        return instance.cls if instance.exact else UNKNOWN
    in_class = classes.member(run, instance.cls, name)
    if isinstance(in_class, Function) and in_class.is_property:
        return _bound(run, in_class, instance)
    family = classes.lineage(run, instance.cls)
    found = [
        hooks.as_inherited(run, instance.cls, base, name, field_value(run, base, name))
        for base in family.classes
        if name in base.body["fields"]
    ]
    if not found and isinstance(in_class, Function):
        return _bound(run, in_class, instance)
    if instance.slots and name in instance.slots.data:
        found.append(present(instance.slots.data[name]))
    if not found and in_class is ABSENT and not (instance.exact or family.in_release):
        heirs = classes.heirs(run, instance.cls)
        found = [field_value(run, heir, name) for heir in heirs if name in heir.body["fields"]]
    if in_class is ABSENT and set(found) == {UNKNOWN}:
        return UNKNOWN
    if in_class is not ABSENT:
        # What the methods assign says more than an annotation that lists the possibilities.
        is_wide = in_class is UNKNOWN or len(set(atoms(in_class)) - {NONE}) > 1
        if not (found and is_wide):
            found = [hints.replacing_unknown(value, in_class) for value in found]
            found.append(_bound(run, in_class, instance))
    if not found:
        is_open = classes.has_unlisted_members(run, instance.cls, name, on_instance=True)
        return UNKNOWN if is_open else ABSENT
    known = dict(zip(classes.type_parameters(instance.cls), instance.type_arguments, strict=False))
    if len(family.classes) > 1 and not known:
        known = {n: UNKNOWN for base in family.classes for n in classes.type_parameters(base)}
    return _changeable(hints.substituted(either(found), known), instance)


def _changeable(value: Value, instance: Instance) -> Value:
    """Return the value with its constants as mere defaults, unless the release decided them."""
    constants = [atom for atom in atoms(value) if isinstance(atom, (Const, Items))]
    if not constants or (not instance.cls.dated and any(map(is_dated, constants))):
        return value
    if len(constants) < len(atoms(value)) and constants == [NONE]:
        return value
    if all(isinstance(atom, Items) and not atom.closed for atom in constants):
        return value
    if isinstance(value, Items) and value.items and not instance.cls.dated:
        return value
    if len(constants) > 1 and any(conditions for _, conditions in options(value)):
        return value
    return either([value, UNKNOWN])


def field_value(run: Run, cls: Class, name: str) -> Value:
    """Return whatever the class's methods leave in `self.name`."""
    setters = cls.body["fields"][name]
    if cls.dated:
        texts = dict.fromkeys(hint for _, hint in setters)
        declared = [text for text in texts if text.startswith("_:")][:1]
        return run.remember(
            (cls, name, "field"),
            lambda: either(_hinted(run, cls, text) for text in declared or texts),
            UNKNOWN,
            dated=True,
        )
    unfinished = (f.node.name for f in run.running if isinstance(f, Function) and f.owner is cls)
    if not {method for method, _ in setters}.isdisjoint(unfinished):
        return _left_field(run, cls, name)
    return run.remember((cls, name, "field"), lambda: _left_field(run, cls, name), UNKNOWN, False)


def _left_field(run: Run, cls: Class, name: str) -> Value:
    found: list[Value] = []
    for method in dict.fromkeys(method for method, _ in cls.body["fields"][name]):
        function = classes.defined_in(run, cls, method)
        found.append(
            functions.left_in(run, function, name) if isinstance(function, Function) else UNKNOWN
        )
    value = present(either(found)) if set(found) != {ABSENT} else UNKNOWN
    if any(isinstance(atom, Table) for atom in atoms(value)) and _is_pruned(run, cls, name):
        return UNKNOWN
    return value


def _is_pruned(run: Run, cls: Class, name: str) -> bool:
    """Return whether another method takes keys out of the dict, at a time that we cannot tell."""

    def search() -> bool:
        setters = {method for method, _ in cls.body["fields"][name]}
        others = (ast.unparse(n) for n in cls.node.body if getattr(n, "name", "") not in setters)
        return any(f".{name}.pop(" in text or f"del self.{name}[" in text for text in others)

    return run.remember((cls, name, "pruned"), search, False, dated=False)


def _hinted(run: Run, cls: Class, text: str) -> Value:
    node, scope = parse_statement(text), classes.body_scope(cls)
    value: Value = UNKNOWN
    with run.apart(scope):
        if isinstance(node, ast.AnnAssign):
            value = hints.instance_of(run, node.annotation, scope)
            for part in ast.unparse(node.target).split(".")[1:]:
                value = run.settle(read(run, value, part, scope), node, scope)
        elif isinstance(node, ast.Assign) and last_name(node.value) != "super":
            value = run.evaluate(node.value, scope)
    return value


def _bound(run: Run, value: Value, receiver: Value) -> Value:
    def bind(atom: Value) -> Value:
        if not isinstance(atom, Function) or "staticmethod" in atom.decorators:
            return atom
        if not isinstance(receiver, Instance):
            return Bound(atom, receiver) if "classmethod" in atom.decorators else atom
        if atom.is_property:
            return functions.property_value(run, atom, receiver)
        return Bound(atom, receiver.cls if "classmethod" in atom.decorators else receiver)

    return mapped(value, bind)


def write(run: Run, owner: Value, name: str, value: Value) -> None:
    for atom in atoms(owner):
        if isinstance(atom, Instance) and atom.slots:
            run.store.write(atom.slots, name, value)
        elif isinstance(atom, (Module, Class)) and atom.dated:
            patches.check(run, atom, name, value)
            run.store.write(run.flow.patched, (atom, name), value)


def exists(run: Run, atom: Value, name: str) -> Value:
    """Return the result of `hasattr` for one alternative."""
    is_stored = isinstance(atom, Instance) and atom.slots and name in atom.slots.data
    owner = atom.cls if isinstance(atom, Instance) else atom
    if isinstance(owner, (Module, Class)) and owner.dated and not is_stored:
        return run.consult(("hasattr", atom, name), lambda run: _exists(run, atom, name))
    return _exists(run, atom, name)


def _exists(run: Run, atom: Value, name: str) -> Value:
    if isinstance(atom, Const):
        return Const(hasattr(atom.value, name))
    cls = atom.cls if isinstance(atom, Instance) else atom
    if isinstance(cls, Class):
        if not classes.lineage(run, cls).in_release:
            return UNKNOWN
        if name in classes.member_names(run, cls, with_fields=cls is not atom):
            return Const(True, dated=True)
    elif not (isinstance(atom, Module) and atom.dated):
        # It may be one of vLLM's objects, whose type we lost.
        return UNKNOWN if isinstance(atom, (External, Module)) else DOUBTFUL
    found = lookup(run, atom, name)
    if found is ABSENT:
        is_open = isinstance(atom, Instance) and _may_be_richer(run, atom, name)
        return DOUBTFUL if is_open or name in run.project.stored_attributes else Const(False, True)
    is_vague = found == DOUBTFUL or (found == UNKNOWN and not isinstance(atom, Module))
    return DOUBTFUL if is_vague else Const(True, dated=True)
