"""Something that a check found wrong, as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

from vllm_compat.core.crash import Crash
from vllm_compat.core.results import Finding, Outcome
from .change import Change
from .fix import Fix
from .script import Script

Evidence = TypeVar("Evidence")


@dataclass(frozen=True)
class Fault(Generic[Evidence]):
    """A fault, before it is reported as a finding.

    Faults are equal when their code and cause are, whichever input showed them.
    """

    code: str
    # What stays the same wherever this fault shows. The finding's id is made from it, so it never
    # holds a sentence of ours.
    cause: Any
    message: str = field(default="", compare=False)
    severity: str = field(default="error", compare=False)
    layer: str = field(default="vllm", compare=False)
    # The tensor, key, file or option at fault.
    name: str | None = field(default=None, compare=False)
    crash: Crash | None = field(default=None, compare=False)
    # The line with which the reproduction ends, if it is not the crash's.
    error: str | None = field(default=None, compare=False)
    # The calls that showed it, as a reproduction.
    script: Script | None = field(default=None, compare=False)
    # What to do about it, for as long as no fix has been tried.
    advice: str | None = field(default=None, compare=False)
    # What may mend it, for the search to try in this order.
    changes: Sequence[Change] = field(default=(), compare=False)
    # The rule of blame that decided whose it is.
    rule: str | None = field(default=None, compare=False)
    # Goes into the finding's `details`.
    details: dict[str, Any] = field(default_factory=dict, compare=False)
    # Whatever else its own check needs, to shrink it or to mend it.
    evidence: Evidence = field(default=cast(Any, None), compare=False)

    @staticmethod
    def of_crash(code: str, crash: Crash, message: str, **rest: Any) -> Fault[Any]:
        """Return the fault whose cause is the crash's, and so is shared by all that crash alike."""
        return Fault(code, crash.cause, message, crash=crash, **rest)

    @property
    def is_error(self) -> bool:
        return self.severity == "error"

    def as_finding(self) -> Finding:
        error = self.error or (self.crash.summary if self.crash else None)
        finding = Finding.of(
            self.code, self.cause, self.severity, self.layer, message=self.message, error=error
        )
        finding.name = self.name
        if self.crash:
            self.crash.locate(finding)
            if finding.file is None and self.layer == "client" and self.crash.frames:
                finding.file, finding.line = (
                    self.crash.frames[-1].short_file,
                    self.crash.frames[-1].line,
                )
        finding.details.update(self.details)
        return finding

    def report(self, outcome: Outcome) -> Finding:
        """Add the fault to `outcome` as a finding, with its reproduction and its advice."""
        finding = self.as_finding()
        if self.script:
            self.script.attach(finding, outcome)
        if self.advice:
            Fix(self.advice, None, None, None).attach(finding, outcome)
        outcome.add(finding)
        return finding
