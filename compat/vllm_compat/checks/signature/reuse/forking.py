"""Share work among forked copies of this process, which inherit all that it has analysed."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
MAX_PROCESSES = 8
MIN_SHARE = 4


def processes_for(count: int, wanted: int | None) -> int:
    # A lock that a third thread holds would stay locked in the copy. The main thread only waits.
    if sys.platform != "linux" or threading.active_count() > 2:
        return 1
    return max(min(wanted or len(os.sched_getaffinity(0)), MAX_PROCESSES, count // MIN_SHARE), 1)


def share(work: Callable[[T], object], items: Sequence[T], processes: int) -> list[T]:
    """Return the items of each share that was finished. `work` must leave its results on disk."""
    parent, children = os.getpid(), {}
    for index in range(processes):
        # Neighbouring releases give the most answers in common.
        own = items[len(items) * index // processes : len(items) * (index + 1) // processes]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            child = os.fork()
        if not child:
            _serve(work, own, parent)
        children[child] = own
    return [item for child, own in children.items() if not os.waitpid(child, 0)[1] for item in own]


def _serve(work: Callable[[T], object], items: Sequence[T], parent: int) -> None:
    done: list[T] = []

    def serve() -> None:
        try:
            for item in items:
                if os.getppid() == parent:
                    work(item)
                    done.append(item)
        finally:
            # The parent does what is left undone itself, and reports what goes wrong.
            os._exit(len(done) < len(items))

    try:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # Connections belong to a thread, so a new one shares none with the parent.
        thread = threading.Thread(target=serve)
        thread.start()
        thread.join()
    finally:
        os._exit(1)
