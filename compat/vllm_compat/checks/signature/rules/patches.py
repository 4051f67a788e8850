"""Where the client's code takes the place of vLLM's, so that vLLM is the caller."""

import ast
import dataclasses
import functools
import re
from collections.abc import Iterator

from vllm_compat.inputs.trees import parse_source
from ..domain.definitions import Class, Function, Module
from ..domain.faults import Break
from ..domain.outlines import last_name
from ..domain.parameters import Arguments, signature_of
from ..domain.values import UNKNOWN, Value, atoms
from ..semantics import classes, constructors, modules
from ..semantics.run import Run
from . import overrides


def check(run: Run, owner: Module | Class, name: str, value: Value) -> None:
    """Check the patch `owner.name = value` against the release's calls."""
    for new in atoms(value):
        if not isinstance(new, (Class, Function)) or new.dated:
            continue
        if isinstance(owner, Module) and isinstance(new, Class):
            _check_class(run, owner, name, new)
        elif isinstance(owner, Module) and isinstance(new, Function):
            old = modules.global_value(run, owner, name)
            if isinstance(old, Function) and old.dated:
                check_replacement(run, old, new, [owner])
        elif isinstance(owner, Class) and isinstance(new, Function):
            method = classes.method(run, owner, name)
            if method and method.dated and not method.decorators:
                check_replacement(run, method, new, [owner.module])


def check_replacement(
    run: Run, old: Function, new: Function, homes: list[Module], heir: Class | None = None
) -> None:
    """Try the calls in `homes`, and else the shortest call that the original allows."""
    name, is_method = old.node.name, old.owner is not None
    bound = is_method and "staticmethod" not in new.decorators
    if new.is_property or "overload" in old.decorators:
        return
    callee = f"self.{name}" if is_method else name
    was_bound = is_method and "staticmethod" not in old.decorators
    for home in dict.fromkeys(homes):
        for call, index in _placed_calls(run, home, callee):
            if is_method and not _can_reach(run, home, index, heir or old.owner):
                continue
            if not overrides.misfits(run, old, Arguments.of(call), was_bound):
                if _try_call(run, new, call, home, bound):
                    return
    signature = signature_of(old.node.args)
    required = [p for p in signature.positional[was_bound:] if p not in signature.optional]
    keywords = [p for p in signature.keyword_only if p not in signature.optional]
    shortest = Arguments([UNKNOWN] * len(required), dict.fromkeys(keywords, UNKNOWN))
    longest = len(signature.positional) - was_bound + len(signature.keyword_only)
    has_stars = bool(signature.star or signature.double_star)
    shortest.more_keywords = has_stars or longest != len(required) + len(keywords)
    for mismatch in overrides.misfits(run, new, shortest, bound)[:1]:
        fault = overrides.fault(new, mismatch, f"any caller of {old.name}", shortest, bound)
        probe = {**fault.probe, "original": [old.module.name, old.name]}
        # The client may be its only caller.
        is_internal = heir is not None and (name == "forward" or _is_called_by_client(run, name))
        _record(run, dataclasses.replace(fault, probe=probe, undecided=is_internal), new)


def _is_called_by_client(run: Run, name: str) -> bool:
    receivers = (getattr(use.node, "value", None) for use in run.project.uses(name))
    return any(receiver and last_name(receiver) != "super" for receiver in receivers)


def _can_reach(run: Run, home: Module, index: int, cls: Class | None) -> bool:
    """Return whether the line lies in a method that instances of `cls` run."""
    before = "\n".join(run.release.lines(home)[: index + 1])
    owners = re.findall(r"(?m)^class (\w+)", before)
    methods = re.findall(r"(?m)^    (?:async )?def (\w+)", before)
    if not (cls and owners and methods):
        return False
    if owners[-1] not in [base.name for base in classes.lineage(run, cls).classes if base.dated]:
        return False
    running = classes.method(run, cls, methods[-1])
    return running is None or running.dated or "super()" in ast.unparse(running.node)


def _check_class(run: Run, home: Module, name: str, new: Class) -> None:
    created = constructors.constructor(run, new)
    for call, _ in _placed_calls(run, home, name):
        if isinstance(created, Function) and not created.dated:
            _try_call(run, created, call, home, True)
    source = "\n".join(run.release.lines(home))
    holders = set(re.findall(rf"([\w.]+)(?:\s*:[^=\n]+)? = \(?\s*{name}\(", source))
    for holder in sorted(holders):
        for method_name in sorted(set(re.findall(rf"\b{re.escape(holder)}\.(\w+)\(", source))):
            method = classes.method(run, new, method_name)
            for call, _ in _placed_calls(run, home, f"{holder}.{method_name}"):
                if method and not method.dated and not method.is_property:
                    _try_call(run, method, call, home, "staticmethod" not in method.decorators)


def _try_call(run: Run, new: Function, call: ast.Call, home: Module, bound: bool) -> bool:
    arguments = Arguments.of(call)
    for mismatch in overrides.misfits(run, new, arguments, bound)[:1]:
        fault = overrides.fault(new, mismatch, home.name, arguments, bound)
        probe = {**fault.probe, "caller": [home.name, ast.unparse(call.func)]}
        _record(run, dataclasses.replace(fault, probe=probe), new)
        return True
    return False


def _record(run: Run, fault: Break, new: Function) -> None:
    """Record the break at the new function. The call comes later, so no handler around the patch helps."""
    line, last = new.node.lineno, new.node.body[0].lineno - 1
    lines = line, max(line, last)
    run.record(dataclasses.replace(fault, file=new.module.path, line=line, lines=lines))


def _placed_calls(run: Run, home: Module, callee: str) -> Iterator[tuple[ast.Call, int]]:
    """Yield each call of `callee` with its line, cut out of the text, since parsing costs far more."""
    lines = run.release.lines(home)
    for index, line in enumerate(lines):
        if callee in line:
            found = re.search(rf"(?<![\w.`]){re.escape(callee)}\(", line)
            if found and not re.search(r"""\b(def|class) $|#|["']""", line[: found.start()]):
                rest = "\n".join([line[found.start() :], *lines[index + 1 : index + 60]])
                call = _leading_call(rest)
                if call and last_name(call) == callee.rpartition(".")[2]:
                    yield call, index


@functools.lru_cache(maxsize=2**10)
def _leading_call(text: str) -> ast.Call | None:
    for closing in re.finditer(r"\)", text):
        try:
            node = parse_source(text[: closing.end()]).body[0]
        except SyntaxError:
            continue
        value = getattr(node, "value", None)
        return value if isinstance(value, ast.Call) else None
    return None


def of_subclass(run: Run, cls: Class) -> None:
    """Record where vLLM's own calls to a method do not fit the client's override of it."""
    bases = [base for base in classes.lineage(run, cls).classes if base.dated]
    for method in classes.methods_of(run, cls) if bases else ():
        name = method.node.name
        original = classes.method(run, cls, name, after=cls)
        if original and original.dated and not name.startswith("__") and not original.is_property:
            if original.owner and "Protocol" not in map(last_name, original.owner.node.bases):
                check_replacement(run, original, method, [b.module for b in bases], cls)
