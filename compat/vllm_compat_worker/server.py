"""The process the host talks to: it imports vLLM once, then forks a child per job.

Both directions are JSON lines. `{"fork": log}` starts a child, which announces its
pid and answers each `protocol.Call` until the host kills it.
Only one child lives at a time, so parent and child can share the pipes.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import json
import os
import signal

from . import supervisor
from .channel import HOST
from .protocol import REHEARSAL
from .releases.abandoned import supply_empty_modules
from .releases.preloading import preload


def main(device: str, scratch: str) -> None:
    supervisor.supervise(scratch)
    supervisor.adopt_orphans()
    HOST.open()
    # Imports make a million objects and little garbage. Each job switches it on again.
    gc.disable()

    supply_empty_modules()
    if device == "cpu":
        from .standins.install import install

        install()
    elif device.startswith(REHEARSAL):
        from .rehearsal.install import describe_card

        describe_card(json.loads(device.removeprefix(REHEARSAL)))
        device = REHEARSAL
    HOST.send({"ready": True})
    for line in HOST.requests:
        request = json.loads(line)
        # Importing vLLM may start CUDA, which does not survive a fork.
        if request.get("preload") and device != "cuda":
            preload(device)
        if "fork" in request:
            _run_child(request["fork"])


def _run_child(log: str) -> None:
    helpers_of_libraries = supervisor.children()
    pid = os.fork()
    if pid == 0:
        try:
            os.setsid()
            output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            os.dup2(output, 1)
            os.dup2(output, 2)
            faulthandler.enable()
            gc.enable()
            HOST.send({"pid": os.getpid()})
            HOST.answer_calls()
        finally:
            os._exit(1)
    status = _wait_for(pid)
    supervisor.end_children(spared=helpers_of_libraries)
    HOST.send({"exit": status})


def _wait_for(pid: int) -> int:
    """Return the child's exit code, and meanwhile bury the orphans that end."""
    while True:
        ended, status = os.wait()
        if ended == pid:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            return os.waitstatus_to_exitcode(status)
