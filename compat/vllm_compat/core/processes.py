"""Run a program that must not outlive us."""

import ctypes
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

PR_SET_PDEATHSIG = 1
# Otherwise an install outlives a killed run, and writes into the folder of the next.
_END_WITH_US = (
    functools.partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, signal.SIGKILL)
    if sys.platform == "linux"
    else None
)


def run(
    command: Sequence[str | os.PathLike[str]],
    *,
    stdin: str = "",
    cwd: str | None = None,
    variables: Mapping[str, str] | None = None,
    seconds: float | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run a command and capture its output. Raises `subprocess.TimeoutExpired` after `seconds`."""
    return subprocess.run(
        command,
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        cwd=cwd,
        env=variables,
        timeout=seconds,
        check=False,
        preexec_fn=_END_WITH_US,
    )
