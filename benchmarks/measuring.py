"""Run a command, and say what it cost."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from pathlib import Path


def measured(
    command: list[str], folder: Path, statuses: tuple[int, ...] = (0, 1)
) -> tuple[float, float, float]:
    """Wall seconds, processor seconds, and peak memory in MB."""
    started = time.monotonic()
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(command, cwd=folder, stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in statuses:
        sys.exit(f"{command[0]} ended with status {process.returncode}.")
    return time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
