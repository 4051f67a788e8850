"""A change that mends a finding. It is verified only if it was rerun and passed."""

from dataclasses import dataclass
from typing import Any

from vllm_compat.core.results import Finding, Outcome
from .script import Script


@dataclass(frozen=True)
class Fix:
    summary: str
    python: str | None
    serve: str | None
    script: Script | None  # None for advice that could not be tried.
    install: str | None = None
    # The package that the fix shows to be at fault.
    culprit: str | None = None
    # False where the script mends the fault, and the check then has no verdict.
    is_verified: bool = True
    # The user's engine options that it does without.
    left_out: tuple[str, ...] = ()
    # The fields that each request is to have.
    request: dict[str, Any] | None = None

    def attach(self, finding: Finding, outcome: Outcome) -> None:
        finding.fix = self.as_json(f"repro/{finding.id}", outcome)
        if self.culprit and finding.layer == "vllm":
            finding.layer = self.culprit

    def as_json(self, folder: str, outcome: Outcome) -> dict[str, Any]:
        """Return the fix as `results.json` has it, and add its script to the outcome's files."""
        path = self.script and self.script.write(folder, "fix", f"Fix: {self.summary}", outcome)
        texts: dict[str, Any] = {
            "summary": self.summary,
            "python": self.python,
            "serve": self.serve,
        }
        texts.update({"install": self.install} if self.install else {})
        texts.update({"left_out": list(self.left_out)} if self.left_out else {})
        texts.update({"request": self.request} if self.request else {})
        return {**texts, "verified": path is not None and self.is_verified, "script": path}
