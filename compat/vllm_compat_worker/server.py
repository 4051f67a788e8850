"""The process the host talks to: it imports vLLM once, then forks a child per job.

Both directions are JSON lines. `{"fork": log}` starts a child, which announces its
pid and answers each `protocol.Call` until the host kills it.
Only one child lives at a time, so parent and child can share the pipes.
"""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import json
import os
import signal
from typing import Any, BinaryIO

from . import supervisor
from .crashes import describe
from .protocol import REHEARSAL, Call, Kept, decode
from .releases.preloading import preload


def main(device: str, scratch: str) -> None:
    supervisor.supervise(scratch)
    supervisor.adopt_orphans()
    # Libraries print to stdout and prompt on stdin, so the protocol moves off both.
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    from .releases.abandoned import supply_empty_modules

    supply_empty_modules()
    if device == "cpu":
        from .standins.install import install

        install()
    elif device.startswith(REHEARSAL):
        from .rehearsal.install import describe_card

        describe_card(json.loads(device.removeprefix(REHEARSAL)))
        device = REHEARSAL
    _send(replies, {"ready": True})
    for line in requests:
        request = json.loads(line)
        # Importing vLLM may start CUDA, which does not survive a fork.
        if request.get("preload") and device != "cuda":
            preload(device)
        if "fork" in request:
            _run_child(request["fork"], requests, replies)


def _run_child(log: str, requests: BinaryIO, replies: BinaryIO) -> None:
    libraries_own = supervisor.children()
    pid = os.fork()
    if pid == 0:
        try:
            os.setsid()
            output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            os.dup2(output, 1)
            os.dup2(output, 2)
            faulthandler.enable()
            _send(replies, {"pid": os.getpid()})
            _answer_calls(requests, replies)
        finally:
            os._exit(1)
    status = _wait_for(pid)
    supervisor.end_children(spared=libraries_own)
    _send(replies, {"exit": status})


def _answer_calls(requests: BinaryIO, replies: BinaryIO) -> None:
    kept: dict[Kept, Any] = {}
    for line in requests:
        call: Call[Any] = Call(**decode(line)["call"])
        try:
            module = importlib.import_module(f"{__package__}.probes.{call.module}")
            arguments = {
                k: kept[v] if isinstance(v, Kept) else v for k, v in call.arguments.items()
            }
            value = getattr(module, call.function)(**arguments)
            if call.keeps:
                kept[call.keeps], value = value, None
            _send(replies, {"value": value})
        except BaseException as error:  # Engines raise SystemExit too.
            _send(replies, {"crash": describe(error)})


def _wait_for(pid: int) -> int:
    """Return the child's exit code, and meanwhile bury the orphans that end."""
    while True:
        ended, status = os.wait()
        if ended == pid:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            return os.waitstatus_to_exitcode(status)


def _send(replies: BinaryIO, message: dict[str, Any]) -> None:
    # The leading newline ends any line that a killed child left half written.
    replies.write(b"\n" + json.dumps(message).encode() + b"\n")
    replies.flush()
