"""Methods that cannot take the calls which reach them through a base class."""

import ast
import copy
import dataclasses

from ..domain.definitions import Class, Function, Instance
from ..domain.faults import Break
from ..domain.outlines import nodes_in, parameters_of
from ..domain.parameters import Arguments, Mismatch, mismatches
from ..domain.values import Value
from ..semantics import classes, constructors
from ..semantics.run import Run
from ..source.project import MENTION


def misfits(run: Run, function: Function, arguments: Arguments, bound: int) -> list[Mismatch]:
    signature = constructors.signature(run, function)
    found = mismatches(signature, function.name, arguments, bound) if signature else []
    if found and function.owner and not function.dated:
        # The client may assign another function to the method, on its class or a subclass.
        family = [function.owner, *classes.heirs(run, function.owner)]
        if any((cls.name, function.node.name) in run.project.replaced for cls in family):
            return []
    return found


def fault(
    function: Function, mismatch: Mismatch, caller: str, arguments: Arguments, bound: int
) -> Break:
    """Return the break in which the client's `function` cannot take a call that `caller` makes."""
    header = ast.unparse(_bare(function.node.args))
    probe = {
        "kind": "override",
        "file": function.module.path,
        "function": function.name,
        "bound": int(bound),
        "positional": len(arguments.positional) + bound,
        "keywords": list(arguments.keywords),
    }
    message = f"{function.name}({header}) cannot take the call that {caller} makes."
    name = function.node.name
    return Break("override", name, "TypeError", mismatch.text, message, probe, mismatch.undecided)


def _bare(node: ast.arguments) -> ast.arguments:
    """Return the parameters without annotations and default values."""
    bare = copy.deepcopy(node)
    bare.defaults = [ast.Constant(...) for _ in node.defaults]
    bare.kw_defaults = [default and ast.Constant(...) for default in node.kw_defaults]
    for parameter in filter(None, (*parameters_of(bare), bare.vararg, bare.kwarg)):
        parameter.annotation = None
    return bare


def of_internal_call(
    run: Run, function: Function, receiver: Value | None, arguments: Arguments
) -> list[Break]:
    """Return the breaks in a call that the client makes to a method of one of its engine classes."""
    name = function.node.name
    if not (isinstance(receiver, Instance) and function.owner) or name == "__init__":
        return []
    candidates = [function]
    if not receiver.exact and not misfits(run, function, arguments, 1):
        heirs = classes.heirs(run, receiver.cls) if name in run.project.engine_methods else []
        found = (classes.defined_in(run, h, name) for h in heirs if _gets_here(run, h, receiver))
        candidates += [method for method in found if isinstance(method, Function)]
    caller = run.flow.inlined[-1] if run.flow.inlined else run.flow.record.scope.function
    shown = caller.name if caller else "the module"
    return [
        dataclasses.replace(
            fault(method, mismatch, shown, arguments, 1),
            certain=False,
            undecided=mismatch.undecided or not _overrides(run, method),
        )
        for method in candidates
        if _is_engine(method) and not method.is_property
        for mismatch in misfits(run, method, arguments, "staticmethod" not in method.decorators)[:1]
    ]


def _gets_here(run: Run, heir: Class, receiver: Instance) -> bool:
    """Return whether `heir` can get to this call, as it cannot if it replaces the calling method too."""
    scope = run.flow.record.scope
    if not scope.function or scope.receiver is not receiver:
        return True
    name = scope.function.node.name
    running = classes.method(run, heir, name)
    if running is None or running is scope.function or running.dated:
        return True
    return any(getattr(node, "attr", "") == name for node in nodes_in(running.node))


def _overrides(run: Run, method: Function) -> bool:
    owner = method.owner
    return bool(owner and classes.method(run, owner, method.node.name, after=owner))


def _is_engine(method: Function) -> bool:
    return bool(method.owner and MENTION.search(f"{method.module.path} {method.owner.name}"))


def of_abstract_methods(run: Run, cls: Class) -> list[Break]:
    return [
        Break(
            "override",
            method.node.name,
            "TypeError",
            f"Can't instantiate abstract class {cls.name}",
            f"{cls.name} does not implement the abstract method {method.name}.",
            {"kind": "abstract", "target": [method.module.name, method.name]},
        )
        for method in classes.abstract_methods(run, cls)
    ]
