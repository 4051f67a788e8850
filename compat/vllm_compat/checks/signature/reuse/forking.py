"""Share work among forked copies of this process, which inherit all that it has analysed."""

import functools
import mmap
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
FREE, TAKEN, DONE = range(3)


def processes_for(count: int, wanted: int | None) -> int:
    # A lock that a third thread holds would stay locked in the copy. The main thread only waits.
    if sys.platform != "linux" or threading.active_count() > 2:
        return 1
    return max(min(wanted or len(os.sched_getaffinity(0)), MAX_PROCESSES, count // MIN_SHARE), 1)


def share(work: Callable[[T], object], items: Sequence[T], processes: int) -> list[T]:
    """Return the items that were finished. `work` must leave its results on disk.

    Now and then two copies take the same item, which only costs time.
    """
    parent, children = os.getpid(), []
    with mmap.mmap(-1, len(items)) as states:

        def serve(places: list[int]) -> None:
            for place in places:
                if states[place] == FREE and os.getppid() == parent:
                    states[place] = TAKEN
                    work(items[place])
                    states[place] = DONE

        for index in range(processes):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)
                children.append(os.fork())
            if not children[-1]:
                _in_copy(functools.partial(serve, _route(len(items), index, processes)))
        for child in children:
            os.waitpid(child, 0)
        return [item for place, item in enumerate(items) if states[place] == DONE]


def _route(count: int, index: int, processes: int) -> list[int]:
    """Return a process's order of releases: neighbours share most, so processes walk towards each other."""
    start = count * (index + index % 2) // processes
    places = [*range(start, count), *range(start)]
    return places[::-1] if index % 2 else places


def _in_copy(work: Callable[[], None]) -> None:
    def serve() -> None:
        try:
            work()
        finally:
            # The parent does what is left undone itself, and reports what goes wrong.
            os._exit(0)

    try:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # Connections belong to a thread, so a new one shares none with the parent.
        thread = threading.Thread(target=serve)
        thread.start()
        thread.join()
    finally:
        os._exit(1)
