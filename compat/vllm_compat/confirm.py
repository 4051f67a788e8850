"""Run a source finding's reproduction in the real release, to see whether it holds."""

from __future__ import annotations

import copy
import dataclasses
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from . import processes
from .environments.environment import Environment
from .results import Finding, Outcome
from .secrets import scrub
from .workers import SETTINGS


def confirm_errors(
    outcome: Outcome, environment: Callable[[], Environment], seconds: float, settled: set[str]
) -> Outcome:
    """Once a finding, on the first release that has it, since each release is gigabytes."""
    confirmed = dataclasses.replace(
        outcome, status="pass", reason="Every error was refuted.", findings=[]
    )
    for finding in outcome.findings:
        if finding.severity == "error" and finding.id not in settled:
            finding = copy.deepcopy(finding)
            confirm(finding, outcome, environment(), seconds)
            if finding.severity == "error":
                settled.add(finding.id)
        confirmed.add(finding)
    return confirmed


def confirm(finding: Finding, outcome: Outcome, environment: Environment, seconds: float) -> None:
    """Record the answer in the finding. A refuted error becomes a note."""
    assert finding.repro is not None
    folder = Path(finding.repro).parent
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in outcome.files.items():
            if Path(name).parent == folder:
                Path(scratch, Path(name).name).write_text(text, encoding="utf-8")
        command = [environment.python, Path(finding.repro).name]
        try:
            variables = {**os.environ, **SETTINGS}
            ran = processes.run(command, cwd=scratch, variables=variables, seconds=seconds)
        except subprocess.TimeoutExpired:
            finding.details["confirmation"] = f"not confirmed: no answer within {seconds:g} s"
            return
    release, errors = environment.packages["vllm"], scrub(ran.stderr).strip()
    if ran.returncode == 0:
        finding.severity, answer = "note", f"refuted on {release}"
    elif finding.error and finding.error in errors:
        answer = f"confirmed on {release}"
    else:
        answer = f"not confirmed on {release}: it ended in {errors.rpartition(chr(10))[2][:200]}"
    finding.details["confirmation"] = answer
