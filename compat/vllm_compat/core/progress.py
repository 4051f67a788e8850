"""Long steps announce themselves here, for a front that draws progress bars."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(eq=False)
class Step:
    title: str
    measure: Callable[[], float]  # How much is done.
    total: float | None = None
    is_bytes: bool = False


_running: list[Step] = []


def running() -> list[Step]:
    return list(_running)


@contextlib.contextmanager
def showing(step: Step) -> Iterator[None]:
    _running.append(step)
    try:
        yield
    finally:
        _running.remove(step)


def writing(title: str, folder: Path, total: float | None = None) -> Step:
    """A download by another program, which is measured by how far it has filled the disk."""
    disk = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    before = shutil.disk_usage(disk).used

    def measure() -> float:
        written = max(shutil.disk_usage(disk).used - before, 0)
        return min(written, total or written)

    return Step(title, measure, total, is_bytes=True)
