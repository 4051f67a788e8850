"""A change that was rerun and passed."""

from __future__ import annotations

from dataclasses import dataclass

from ..repro.script import Script
from ..results import Finding, Outcome
from ..subjects.models import Model


@dataclass(frozen=True)
class Fix:
    summary: str
    python: str | None
    serve: str | None
    script: Script
    install: str | None = None
    # The model with the fix applied, where the fix is a change to it.
    model: Model | None = None

    def attach(self, finding: Finding, outcome: Outcome) -> None:
        path = self.script.write(f"repro/{finding.id}/fix.py", f"Fix: {self.summary}", outcome)
        texts = {"summary": self.summary, "python": self.python, "serve": self.serve}
        texts.update({"install": self.install} if self.install else {})
        finding.fix = {**texts, "verified": True, "script": path}
