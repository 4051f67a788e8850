"""An attribute that a base class fills from a method, where a subclass overrides that method."""

from ..domain.definitions import Class, Function, Instance
from ..domain.values import UNKNOWN, Value, atoms, choice, options
from ..semantics import classes
from ..semantics.run import Run
from . import functions


def as_inherited(run: Run, cls: Class, base: Class, name: str, value: Value) -> Value:
    """Return what `self.name` holds in `cls`, where `base` with its own methods leaves `value` there."""
    if base is cls or base.dated or not _objects_of_vllm(value):
        return value
    setters = (classes.defined_in(run, base, setter) for setter, _ in base.body["fields"][name])
    nodes = (setter.node for setter in setters if isinstance(setter, Function))
    for hook in sorted({used for node in nodes for used in functions.fields_used(node)[0]}):
        old, new = classes.method(run, base, hook), classes.method(run, cls, hook)
        if old and new and old is not new and not old.dated:
            returned = functions.result_of(run, old) or UNKNOWN
            if replaced := _objects_of_vllm(returned) & _objects_of_vllm(value):
                instead = UNKNOWN if new.dated else functions.result_of(run, new) or UNKNOWN
                value = choice(
                    (instead if isinstance(atom, Instance) and atom.cls in replaced else atom, when)
                    for atom, when in options(value)
                )
    return value


def _objects_of_vllm(value: Value) -> set[Class]:
    return {atom.cls for atom in atoms(value) if isinstance(atom, Instance) and atom.cls.dated}
