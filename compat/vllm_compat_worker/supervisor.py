"""See to it that no process and no temporary file outlives the host, however it ends."""

from __future__ import annotations

import contextlib
import ctypes
import glob
import os
import select
import shutil
import signal
import sys
from collections.abc import Collection

PR_SET_CHILD_SUBREAPER = 36
POLL_MILLISECONDS = 100


def supervise(scratch: str) -> None:
    """Returns in a child. This process stays small, and idle enough to notice the host's end."""
    adopt_orphans()
    server = os.fork()
    if server == 0:
        return
    host = select.poll()
    host.register(sys.stdin, select.POLLHUP)
    while not host.poll(POLL_MILLISECONDS):
        ended, status = os.waitpid(server, os.WNOHANG)
        if ended:
            end_children()
            code = os.waitstatus_to_exitcode(status)
            if not host.poll(0):  # The host still wants the log.
                os._exit(code if code >= 0 else 128 - code)
            break
    end_children()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def adopt_orphans() -> None:
    """Servers and daemons leave their process group, but they cannot leave us."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def children() -> set[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return set()
    found = set()
    for path in glob.glob("/proc/[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError), open(path, "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.add(int(path.split("/")[2]))
    return found


def end_children(spared: Collection[int] = ()) -> None:
    """Each one's own children then become ours, and go in the next round."""
    while strays := children().difference(spared):
        for pid in strays:
            os.kill(pid, signal.SIGKILL)
        for pid in strays:
            os.waitpid(pid, 0)
