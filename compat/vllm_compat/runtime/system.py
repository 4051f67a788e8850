"""What running vLLM needs of the operating system. Reading source or results needs none of it."""

import os
import sys
from typing import IO

from vllm_compat.core.errors import Untested


def require_fork() -> None:
    """Raise `Untested` where no worker can run."""
    if not hasattr(os, "fork"):
        raise Untested("vLLM does not run on Windows; check this on Linux, such as under WSL.")


def lock_shared(file: IO[str]) -> None:
    """Wait for a lock that others may hold too. It ends when the file is closed."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_SH)


def try_lock(file: IO[str]) -> bool:
    """Take the only lock, or return False if another is held. On Windows no run holds one."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True
