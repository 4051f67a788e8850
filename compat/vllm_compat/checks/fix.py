"""A change that mends a finding. It is verified only if it was rerun and passed."""

from dataclasses import dataclass

from vllm_compat.core.results import Finding, Outcome
from vllm_compat.inputs.models import Model
from .script import Script


@dataclass(frozen=True)
class Fix:
    summary: str
    python: str | None
    serve: str | None
    script: Script | None  # None for advice that could not be tried.
    install: str | None = None
    # The model with the fix applied, where the fix is a change to it.
    model: Model | None = None
    # The package that the fix shows to be at fault.
    culprit: str | None = None

    def attach(self, finding: Finding, outcome: Outcome) -> None:
        title = f"Fix: {self.summary}"
        path = self.script and self.script.write(f"repro/{finding.id}", "fix", title, outcome)
        texts = {"summary": self.summary, "python": self.python, "serve": self.serve}
        texts.update({"install": self.install} if self.install else {})
        finding.fix = {**texts, "verified": path is not None, "script": path}
        if self.culprit and finding.layer == "vllm":
            finding.layer = self.culprit
