"""Run a source finding's reproduction in the real release, to see whether it holds."""

import copy
import dataclasses
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from vllm_compat.core import processes
from vllm_compat.core.errors import Untested
from vllm_compat.core.files import write_atomically
from vllm_compat.core.results import Finding, Outcome
from vllm_compat.core.secrets import scrub
from vllm_compat.runtime.environments.environment import Environment


def confirm_errors(
    outcome: Outcome, environment: Callable[[], Environment], seconds: float, settled: set[str]
) -> Outcome:
    """Run each error's reproduction, on only the first release that has it, since each is gigabytes."""
    confirmed = dataclasses.replace(
        outcome, status="pass", reason="Every error was refuted.", findings=[]
    )
    for finding in outcome.findings:
        if finding.severity == "error" and finding.id not in settled:
            finding = copy.deepcopy(finding)
            try:
                confirm(finding, outcome, environment(), seconds)
            except Untested as stop:  # The sources still show it.
                finding.details["confirmation"] = f"not confirmed: {stop}"
            if finding.severity == "error":
                settled.add(finding.id)
        confirmed.add(finding)
    return confirmed


def confirm(
    finding: Finding, outcome: Outcome, environment: Environment, seconds: float
) -> bool | None:
    """Return whether the finding holds, or None if that stays open, and record it in the finding.

    A refuted error becomes a note.
    """
    assert finding.repro is not None
    with tempfile.TemporaryDirectory() as scratch:
        contents = {name: text.encode() for name, text in outcome.files.items()}
        contents.update({name: Path(path).read_bytes() for name, path in outcome.copies.items()})
        for name, content in contents.items():
            if Path(name).is_relative_to(Path(finding.repro).parent):
                write_atomically(Path(scratch, name), content)
        try:
            ran = processes.run([environment.python, finding.repro], cwd=scratch, seconds=seconds)
        except subprocess.TimeoutExpired:
            finding.details["confirmation"] = f"not confirmed: no answer within {seconds:g} s"
            return None
    release, errors = environment.packages["vllm"], scrub(ran.stderr).strip()
    if ran.returncode == 0:
        finding.severity, finding.details["confirmation"] = "note", f"refuted on {release}"
        return False
    if finding.error and finding.error in errors:
        finding.details["confirmation"] = f"confirmed on {release}"
        return True
    ending = errors.rpartition("\n")[2][:200]
    finding.details["confirmation"] = f"not confirmed on {release}: it ended in {ending}"
    return None
