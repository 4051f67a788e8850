"""A change that was rerun and passed."""

from __future__ import annotations

import json
import shlex
from dataclasses import dataclass
from typing import Any

from ..repro.script import Script
from ..results import Finding, Outcome


@dataclass(frozen=True)
class Fix:
    summary: str
    python: str | None
    serve: str | None
    script: Script

    def attach(self, finding: Finding, outcome: Outcome) -> None:
        path = self.script.write(f"repro/{finding.id}/fix.py", f"Fix: {self.summary}", outcome)
        texts = {"summary": self.summary, "python": self.python, "serve": self.serve}
        finding.fix = {**texts, "verified": True, "script": path}


def as_flags(options: dict[str, Any]) -> str:
    words = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", value if isinstance(value, str) else json.dumps(value)]
    return shlex.join(words)
