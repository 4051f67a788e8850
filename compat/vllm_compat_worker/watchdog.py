"""End a client whose engine has died, with every process that it started."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from .scripting import showing_root_cause


def stop_all(status: int) -> None:
    import psutil

    first = psutil.Process(int(os.environ["VLLM_COMPAT_FIRST_PID"]))
    for process in [*first.children(recursive=True), first]:
        if process.pid != os.getpid():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    os._exit(status)


def end_when_the_engine_dies() -> None:
    # A dead engine only logs its error, and many clients then wait for ever.
    os.environ.setdefault("VLLM_COMPAT_FIRST_PID", str(os.getpid()))
    loops = {"run_engine_loop", "run_mp_engine", "run_engine_core", "output_handler", "run_asgi"}
    make_record = logging.getLogRecordFactory()

    def watch(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        error = record.exc_info[1] if record.exc_info else None
        while isinstance(error, Exception) and record.levelno >= logging.ERROR:
            if loops & {frame.name for frame in traceback.extract_tb(error.__traceback__)}:
                sys.excepthook(type(error), error, error.__traceback__)
                stop_all(1)
            error = error.__cause__
        return record

    logging.setLogRecordFactory(watch)


@contextlib.contextmanager
def ending_every_process() -> Iterator[None]:
    """For a reproduction, which the engine's threads would never let end."""
    try:
        with showing_root_cause():
            yield
    except SystemExit as ending:
        if ending.code:
            print(ending.code, file=sys.stderr, flush=True)
            stop_all(1)
    sys.stdout.flush()
    stop_all(0)
