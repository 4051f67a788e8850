"""A call from one part of a client to another, in a copy of it that we do not have."""

import ast
import re

from packaging.version import Version

from vllm_compat.checks.signature.domain.outlines import FunctionNode, last_name
from vllm_compat.checks.signature.domain.parameters import Arguments, mismatches, signature_of
from vllm_compat.core.ranges import as_ranges
from vllm_compat.inputs.history import read_each
from .. import sources
from ..answer import Answer, Fix
from ..case import Case
from ..reading.frames import Frame
from ..reading.misfits import CALLS, Misfit, misfit_of
from ..reading.names import distribution_of
from ..reading.tracebacks import Error, Failure
from ..sentences import sentence

MISMATCHED, FITS, OPEN, ABSENT = "mismatched", "fits", "open", "absent"


def answer(case: Case, failure: Failure) -> Answer | None:
    misfit, frame = misfit_of(failure.error), failure.raiser
    if not (misfit and misfit.kind in CALLS and frame and frame.package):
        return None
    project, (cls, _, method) = distribution_of(frame.package), misfit.owner.partition(".")
    if project not in case.report.clients or not method.isidentifier():
        return None
    nearest = case.releases.of(project).versions
    homes = sources.files_defining(project, nearest[0], cls) if nearest else []
    release = (case.releases.of("vllm").versions or sources.current("vllm")[-1:])[0]
    if len(homes) != 1 or sources.files_defining("vllm", release, cls):
        return None
    current = sources.current(project)
    states = read_each(current, lambda v: _state(project, v, homes[0], frame, misfit))
    if states.get(nearest[0]) == ABSENT:
        return None  # It may be inherited from another package.
    caller = frame.function or sentence("its-caller")
    cause = sentence("call-within-client", method=misfit.owner, caller=caller, project=project)
    result = Answer("explained", cause, "client", failure)
    key, row = (project, misfit.owner, frame.file), f"the reporter's copy of {project}"
    place = {"name": method, "file": frame.file, "line": frame.line}
    case.record(result, "signature.override", key, release, row, "fail", **place)
    result.evidence = f"The method and its caller were read in {len(states)} releases of {project}."
    _describe_releases(result, project, states, nearest[0])
    if MISMATCHED not in states.values():
        if project not in case.report.versions:
            case.account.packages.pop(project, None)
        result.remarks.append("To reproduce it, rerun triage with `--client` on that source.")
    return result


def _describe_releases(result: Answer, project: str, states: dict[str, str], nearest: str) -> None:
    by_state = {s: [v for v in states if states[v] == s] for s in (MISMATCHED, FITS, OPEN)}
    if by_state[MISMATCHED]:
        result.affected = f"{project} {as_ranges(by_state[MISMATCHED], states)}"
    elif by_state[OPEN]:
        result.affected = (
            f"unknown: in {project} {as_ranges(by_state[OPEN], states)} it depends on the "
            "arguments that are passed through"
        )
    else:
        result.affected = f"no published release of {project}"
        result.cause += sentence("unreleased", project=project)
    result.fix = Fix(sentence("mend-method"))
    if later := [version for version in by_state[FITS] if Version(version) >= Version(nearest)]:
        result.fix = Fix(sentence("install-or-mend-method", project=project, version=later[0]))


def _state(project: str, version: str, home: str, frame: Frame, misfit: Misfit) -> str:
    """Return whether the method takes its caller's arguments in this release of the client."""
    cls, _, name = misfit.owner.partition(".")
    method = _find(project, version, home, [cls, name])
    if not isinstance(method, FunctionNode):
        return ABSENT
    caller = _find(project, version, frame.file, [])
    calls = [
        node
        for node in (ast.walk(caller) if caller else ())
        if isinstance(node, ast.Call) and last_name(node) == (cls if name == "__init__" else name)
    ]
    bound = "staticmethod" not in map(last_name, method.decorator_list)
    signature, is_open = signature_of(method.args), not calls
    for call in calls:
        arguments = Arguments.of(call)
        for mismatch in mismatches(signature, misfit.owner, arguments, bound):
            found = misfit_of(Error("TypeError", mismatch.text))
            if found and found.agrees_with(misfit):
                return MISMATCHED
        is_open |= arguments.more_positional
        is_open |= arguments.more_keywords and _could_be_passed(misfit, method)
    return OPEN if is_open else FITS


def _could_be_passed(misfit: Misfit, method: FunctionNode) -> bool:
    signature = signature_of(method.args)
    if misfit.kind == "keyword":
        return not signature.double_star and misfit.name not in signature.keywords
    return misfit.kind != "count"


def _find(project: str, version: str, file: str, path: list[str]) -> ast.AST | None:
    """Return the definition at `path` in the file, which is found by its name if it has moved."""
    names = sources.tree(project, version).names
    moved = [name for name in names if name.endswith(re.sub(".*/", "/", file))]
    text = sources.text(project, version, moved[0] if len(moved) == 1 else file)
    node: ast.AST | None = sources.syntax(text) if text else None
    for name in path:
        inner = ast.iter_child_nodes(node) if node else ()
        node = next((child for child in inner if getattr(child, "name", None) == name), None)
    return node
