"""Features that the client itself refuses on a release, though not on the path to the break.

The refusal may come in a launcher and the break in a worker, so which runs first is not known.
"""

import ast

from .domain.definitions import Module
from .domain.faults import Break
from .domain.outlines import FunctionNode, last_name, nodes_in, parameters_of
from .survey import Survey

INSPECTORS = ("signature", "getfullargspec", "fields")


def is_refused(survey: Survey, cls: ast.ClassDef, module: Module) -> bool:
    """Return whether the client itself looks for a misfit of the base's constructor, and refuses it."""
    bases = set(map(last_name, cls.bases))
    misfits = [
        fault
        for member in cls.body
        if getattr(member, "name", "") == "__init__" and (record := survey.record(member))
        for fault in record.faults
        if fault.code == "call" and fault.probe["target"][1].removesuffix(".__init__") in bases
    ]
    tree = survey.project.syntax(module)
    checks = (n for n in tree.body if isinstance(n, FunctionNode)) if tree and misfits else ()
    return any(
        all(_looks_for(check, fault) for fault in misfits)
        and any(isinstance(use.node, ast.expr) for use in survey.project.uses(check.name))
        for check in checks
        if not parameters_of(check.args) and survey.refuses_release(check)
    )


def _looks_for(check: FunctionNode, fault: Break) -> bool:
    nodes, base = nodes_in(check), fault.probe["target"][1].removesuffix(".__init__")
    inspected = {
        last_name(part)
        for node in nodes
        if isinstance(node, ast.Call) and last_name(node) in INSPECTORS
        for part in nodes_in(node)
    }
    asked = {node.value for node in nodes if isinstance(node, ast.Constant)}
    return base in inspected and (fault.probe["problem"] == "count" or fault.name in asked)
