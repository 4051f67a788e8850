"""The state of one client's analysis against one release."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar, cast

from ..domain.definitions import Class, Function, Module, Scope
from ..domain.faults import BROAD, Break, Failed, ancestors
from ..domain.parameters import Arguments
from ..domain.store import Exit, PathEnd, Store
from ..domain.values import DOUBT, TRUE, UNKNOWN, Slots, Value, as_dated, true_flags
from ..reuse.memory import Kept, Premises, Stale, comparable, is_users_data
from ..source.project import Project
from ..source.release import Release

T = TypeVar("T")
V = TypeVar("V", bound="Value | None")
MAX_NESTED_RESULTS = 40
NOWHERE = Scope(Module("", "", dated=False))


@dataclass
class Handler:
    catches: frozenset[str]
    guards: bool  # False if it only raises again.
    blames_version: bool = False  # It raises an error of its own, which quotes the version.
    arrivals: list[Exit] = field(default_factory=list)
    faults: list[Break] = field(default_factory=list)


@dataclass
class Attempt:
    """A `try` that is in progress."""

    mark: int
    handlers: list[Handler]
    touches: int = 0
    # Around a statement or two, a catch-all is aimed at them. Around more, it is a last resort.
    is_narrow: bool = True


@dataclass
class Target:
    """Where `return`, `break` or `continue` leads."""

    mark: int
    exits: list[Exit] = field(default_factory=list)
    in_doubt: int = 0


@dataclass
class Record:
    """What came of running one function or module body with unknown arguments."""

    scope: Scope
    faults: dict[Break, None] = field(default_factory=dict)
    # For each use of a client's name that was reached: whether in doubt, and what is caught.
    seen: dict[ast.AST, set[tuple[bool, frozenset[str]]]] = field(default_factory=dict)
    # What it defines, and whether only in doubt.
    defined: dict[Function | Class, bool] = field(default_factory=dict)
    result: Value | None = UNKNOWN  # None if it always raises.
    # Arguments that it passes as false because of the release.
    switched_off: set[str] = field(default_factory=set)
    # Functions that it calls with something other than the class that they are annotated with.
    misdeclared: set[tuple[ast.AST, str]] = field(default_factory=set)
    reads_before: int = 0
    met_doubt: bool = False  # Known arguments might have settled it.
    dated_names: set[str] = field(default_factory=set)


@dataclass
class Flow:
    """The state of the walk through one record."""

    record: Record
    store: Store = field(default_factory=Store)
    attempts: list[Attempt] = field(default_factory=list)
    returns: list[Target] = field(default_factory=list)
    loops: list[tuple[Target, Target]] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)
    inlined: list[Function] = field(default_factory=list)
    statement: ast.stmt | None = None
    # What the client has set on vLLM's modules and classes so far.
    patched: Slots = field(default_factory=Slots)
    quiet: bool = False
    typing: bool = False
    decided: int = 0  # Enclosing branches that the release chose.
    risks: int = 0  # Operations so far that may raise for reasons we cannot see.
    steps: int = 0


class Run:
    """One analysis of one client against one release."""

    # Evaluation is recursive. The lower modules re-enter it here, and `analysis` fills these in.
    evaluate: ClassVar[Callable[[Run, ast.expr, Scope], Value]]
    execute: ClassVar[Callable[[Run, ast.stmt, Scope], None]]
    execute_block: ClassVar[Callable[[Run, list[ast.stmt], Scope], Value]]
    execute_module: ClassVar[Callable[[Run, ast.Module | None, Record], None]]
    has_attribute: ClassVar[Callable[[Run, Value, str], Value]]
    set_attribute: ClassVar[Callable[[Run, Value, str, Value], None]]
    is_subset: ClassVar[Callable[[Run, Value, Value], Value]]
    inline: ClassVar[Callable[[Run, Function, Value | None, Arguments], Value]]
    record_of: ClassVar[Callable[[Run, Function], Record]]
    call_library: ClassVar[Callable[[Run, str, Arguments, ast.Call, Scope], Value]]

    def __init__(self, project: Project, release: Release) -> None:
        self.project, self._release = project, release
        project.identities.forget_bodies()
        self.flow = Flow(Record(NOWHERE), quiet=True)
        self.touches = 0  # Grows whenever something that depends on the release is read.
        self.running: dict[Hashable, Record] = {}
        self.classes: list[Class] = []
        self.heirs: dict[Class, tuple[int, list[Class]]] = {}
        self._pins = 0  # Grows whenever it is read directly.
        self.reads = 0  # Like `touches`, but also counts what nested computations read.
        self._premises: Premises = {}
        self._reliances = 0
        self._in_release = False  # What is being computed is the release's own, and never kept.
        self._for_this_release: dict[Hashable, Kept] = {}
        self._answers: dict[Hashable, Any] = {}
        self._pending: set[Hashable] = set()
        self._verifying: set[Hashable] = set()

    @property
    def release(self) -> Release:
        self.pin()
        return self._release

    @property
    def store(self) -> Store:
        return self.flow.store

    def pin(self) -> None:
        """Record that what is being computed holds for this release alone."""
        self.touches += 1
        self._pins += 1
        self.reads += 1

    def limit(self) -> None:
        """Like `pin`, where there is no sign that the release decided anything."""
        self._pins += 1

    def remember(self, key: Hashable, compute: Callable[[], T], circular: T, dated: bool) -> T:
        """Compute once: for other releases too, as far as the answer allows."""
        kept = self._for_this_release.get(key) or (None if dated else self._still_true(key))
        if kept and not (kept.touched or kept.pinned or kept.premises):
            return kept.result  # type: ignore[no-any-return]
        if kept is None:
            if key in self._pending or len(self._pending) > MAX_NESTED_RESULTS:
                self._pins += dated
                if not (dated or key in self._pending):
                    self.give_up("a long chain of definitions")
                return circular
            kept = self._for_this_release[key] = self._computed(key, compute, dated)
            if not kept.pinned:
                self.project.shared[key] = kept
            elif not dated:
                self.project.shared.pop(key, None)
        self.touches += kept.touched
        self._pins += kept.pinned
        self.reads += kept.pinned or bool(kept.premises)
        if kept.premises:
            self._premises.update(kept.premises)
            self._reliances += 1
        return cast(T, kept.result)

    def _computed(self, key: Hashable, compute: Callable[[], Any], dated: bool) -> Kept:
        saved = self.touches, self._pins, self._premises
        self.touches, self._pins, self._premises = dated, dated, {}
        self._pending.add(key)
        was_in_release, self._in_release = self._in_release, dated
        self.reads += dated
        try:
            result = compute()
            pinned = self._pins > 0
            # What it learnt from its own unfinished state is no premise.
            premises = {k: v for k, v in self._premises.items() if not pinned and k[0] != key}
            return Kept(result, premises, self.touches > 0, pinned)
        finally:
            self._pending.discard(key)
            self._in_release = was_in_release
            self.touches, self._pins, self._premises = saved

    def _still_true(self, key: Hashable) -> Kept | None:
        kept: Kept | None = self.project.shared.get(key)
        if kept is None or key in self._verifying or key in self._pending:
            return None
        if kept.premises:
            saved = self.touches, self._pins, self._premises
            self._premises = {}
            self._verifying.add(key)
            try:
                holds = all(self._holds(name, *premise) for name, premise in kept.premises.items())
            finally:
                self._verifying.discard(key)
                self.touches, self._pins, self._premises = saved
            if key in self._for_this_release or not holds:
                return self._for_this_release.get(key)
        self._for_this_release[key] = kept
        return kept

    def _holds(self, key: Hashable, ask: Callable[[Run], Any], expected: Any) -> bool:
        if key in self._answers:
            return bool(self._answers[key] == expected)
        try:
            answer = ask(self)
        except Stale:
            return False
        try:
            form = comparable(answer)
        except (LookupError, RecursionError):
            return False
        if not self.running:
            self._answers[key] = form
        return bool(form == expected)

    @contextlib.contextmanager
    def unnoticed(self) -> Iterator[None]:
        """Record no read of the release inside this block, since the caller accounts for them."""
        saved = self.touches, self._pins, self._premises, self.reads
        self._premises = {}
        try:
            yield
        finally:
            self.touches, self._pins, self._premises, self.reads = saved

    @property
    def dependence(self) -> int:
        """Grows with everything read that could differ on another release."""
        return self.touches + self._pins + self._reliances

    def rely_on(self, key: tuple[Hashable, str | None], ask: Callable[[Run], V]) -> V:
        """Depend on what a part of the client comes to, and not on how it gets there."""
        touches = self.touches
        answer = self._premise(key, ask, ask, None)
        if self.touches > touches and is_users_data(answer):
            self.touches = touches
        return answer

    def consult(
        self,
        key: tuple[Hashable, ...],
        ask: Callable[[Run], Value],
        is_enough: Callable[[Value], bool] | None = None,
    ) -> Value:
        """Depend on an answer of the release's, and not on what was read to give it."""
        if self._in_release or self.flow.patched.data:
            return ask(self)
        typing = self.flow.typing

        def again(run: Run) -> Value:
            with run.apart(NOWHERE, typing=typing):
                return ask(run)
            return UNKNOWN

        return self._premise((*key, typing), ask, again, is_enough)

    def _premise(
        self,
        key: tuple[Hashable, ...],
        ask: Callable[[Run], V],
        again: Callable[[Run], V],
        is_enough: Callable[[V], bool] | None,
    ) -> V:
        pins, outer = self._pins, self._premises
        inner: Premises = {}
        self._premises = inner
        try:
            answer = ask(self)
        except BaseException:
            outer.update(inner)
            raise
        finally:
            self._premises = outer
        if self._pins > pins or inner:
            self._reliances += 1
            with contextlib.suppress(LookupError, RecursionError):
                if is_enough is None or is_enough(answer):
                    outer[key] = again, comparable(answer)
                    self._pins = pins
                    return answer
            outer.update(inner)
        return answer

    @contextlib.contextmanager
    def apart(self, scope: Scope, quiet: bool = True, typing: bool = False) -> Iterator[Record]:
        """Work outside the current path, leaving no trace on it."""
        outer = self.flow
        flow = self.flow = Flow(Record(scope), quiet=quiet, typing=typing)
        try:
            with contextlib.suppress(PathEnd):
                yield flow.record
        finally:
            flow.store.undo_to_older_objects()
            self.flow = outer

    def peek(self, node: ast.expr, scope: Scope) -> Value:
        """Evaluate outside the current path. What raises is UNKNOWN."""
        with self.apart(scope):
            return self.evaluate(node, scope)
        return UNKNOWN

    def dating(self, value: Value) -> Value:
        """Mark the value as the release's doing if a test of the release led here. A user cannot change it."""
        flow = self.flow
        is_decided = flow.decided or any(a.touches < self.touches for a in flow.attempts)
        return as_dated(value) if is_decided else value

    def see(self, node: ast.AST) -> None:
        flow = self.flow
        if not flow.inlined:
            caught = [
                h.catches if a.is_narrow else h.catches - BROAD
                for a in flow.attempts
                for h in a.handlers
                if h.guards
            ]
            context = flow.store.in_doubt, frozenset[str]().union(*caught)
            flow.record.seen.setdefault(node, set()).add(context)

    def throw(self, exception: str, fault: Break | None = None) -> bool:
        """Hand this path to the handler that catches `exception`, if there is one."""
        kinds = ancestors(exception)
        for attempt in reversed(self.flow.attempts):
            handler = next((h for h in attempt.handlers if h.catches & kinds), None)
            if handler and fault and handler.blames_version:
                self.record(dataclasses.replace(fault, undecided=True))
            if handler and (handler.guards or not fault or handler.blames_version):
                if fault and fault.code != "import" and not attempt.is_narrow:
                    if handler.catches & kinds <= BROAD:
                        self.record(dataclasses.replace(fault, undecided=True))
                changes = self.store.since(attempt.mark)
                if fault and fault.undecided:
                    changes[self.store.path, DOUBT] = TRUE
                handler.arrivals.append((changes, UNKNOWN))
                handler.faults += [fault] if fault else []
                return True
        return False

    def settle(self, result: Value, node: ast.AST, scope: Scope) -> Value:
        """Raise what failed. A fault that nothing catches is recorded, and the path goes on."""
        if not isinstance(result, Failed):
            return result
        ends = False
        for fault in result.faults:
            fault = self.placed(fault, node, scope)
            if self.throw(fault.exception, fault):
                ends |= fault.certain and not fault.undecided
            else:
                self.record(fault)
        if ends:
            raise self.store.leave()
        return result.value

    def placed(self, fault: Break, node: ast.AST, scope: Scope) -> Break:
        if fault.file:
            return fault
        line, statement = getattr(node, "lineno", 1), self.flow.statement
        if isinstance(node, ast.Attribute):
            line = node.end_lineno or line
        around = node if statement is None or hasattr(statement, "body") else statement
        lines = getattr(around, "lineno", line), getattr(around, "end_lineno", line)
        return dataclasses.replace(fault, file=scope.module.path, line=line, lines=lines)

    def give_up(self, name: str, place: tuple[str, int] | None = None) -> None:
        """Record `name` as undecided, at `place` or else at the present statement."""
        flow = self.flow
        module = flow.inlined[-1].module if flow.inlined else flow.record.scope.module
        file, line = place or (module.path, getattr(flow.statement, "lineno", 1))
        if file and not (flow.quiet or module.dated):
            fault = Break("unfollowed", name, "", "", "", undecided=True, file=file, line=line)
            flow.record.faults[fault] = None

    def record(self, fault: Break) -> None:
        undecided = fault.undecided or self.store.in_doubt
        # A function that was entered from a caller is also judged on its own.
        if not (self.flow.quiet or (undecided and self.flow.inlined and not fault.written_at)):
            flags = fault.flags | true_flags(self.store.path.data.items())
            fault = dataclasses.replace(fault, undecided=undecided, flags=flags)
            self.flow.record.faults[fault] = None
