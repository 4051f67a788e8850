"""List the marked tests of each release. Each is collected there, since it may import vLLM."""

import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from vllm_compat.core.errors import NoVerdict
from vllm_compat.inputs.suites import Suite, is_within
from vllm_compat_worker.protocol import Collection


@dataclass(frozen=True)
class Listed:
    name: str
    line: int = 0
    markers: tuple[str, ...] = ()


def shared(
    run: str | None, release: str, collect: Callable[[str], Collection]
) -> Collection | None:
    """Return the release's tests, or None if it cannot list them.

    The xdist workers of one `run` on one machine share a file, and so collect only once.
    """

    def attempt() -> Collection | None:
        try:
            return collect(release)
        except NoVerdict:  # Each of its tests meets this again, and reports it.
            return None

    if run is None:
        return attempt()
    file = folder_of(run) / f"{release}.json"
    file.parent.mkdir(mode=0o700, exist_ok=True)
    with FileLock(f"{file}.lock"):
        if not file.exists():
            file.write_text(json.dumps(attempt()))
        found: Collection | None = json.loads(file.read_bytes())
    return found


def folder_of(run: str) -> Path:
    return Path(tempfile.gettempdir(), f"vllm-compat-{run}")


def tests_by_release(
    suite: Suite, collections: dict[str, Collection | None]
) -> dict[str, list[Listed]]:
    """Return each release's tests. For a file that it cannot collect, it gets those of the others."""
    listed = {
        release: [Listed(name, line, tuple(marks)) for name, line, marks in found["tests"]]
        if found
        else []
        for release, found in collections.items()
    }
    known = {test.name: test for tests in listed.values() for test in tests}
    for release, found in collections.items():
        for place in found["files"] if found else ["."]:
            tests = [test for name, test in known.items() if is_within(name, place)]
            listed[release] += tests or map(Listed, _marked_files(suite, place))
    return {release: list(dict.fromkeys(tests)) for release, tests in listed.items()}


def _marked_files(suite: Suite, place: str) -> list[str]:
    """Return the files that stand for the tests of a place that no release could collect."""
    names = [Path(os.path.relpath(path, suite.root)).as_posix() for path in suite.marking]
    if suite.marks_directly:
        return [name for name in names if is_within(name, place) or is_within(place, name)]
    return [place]
