"""The client behind a failure, and what may be done with it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vllm_compat.inputs.clients import find_client
from vllm_compat.inputs.drivers import drivers
from vllm_compat.inputs.runnable_clients import find_runnable
from vllm_compat.inputs.trees import pick_wheel
from . import sources
from .case import Case
from .matching import CARRIERS
from .reading.names import LIBRARIES, distribution_of
from .reading.tracebacks import Failure

MAX_PROJECTS = 2
MAX_WHEEL_BYTES = 200 * 2**20
# Ray carries other packages' calls, and also has a vLLM engine of its own.
NOT_CALLERS = {*LIBRARIES, "jinja2", "openai", *CARRIERS} - {"ray"}


@dataclass(frozen=True)
class Caller:
    source: str  # As a matrix names it.
    project: str | None = None
    version: str | None = None
    has_frames: bool = False
    is_minimal: bool = False
    is_runnable: bool = False  # We can install it and drive it.

    @property
    def name(self) -> str:
        if self.project:
            return f"{self.project} {self.version}"
        return "the failing line" if self.is_minimal else os.path.basename(self.source.rstrip("/"))


def projects_in(failure: Failure) -> list[str]:
    """Return the packages that the traceback passes through, innermost first."""
    packages = (
        frame.package
        for frame in reversed(failure.frames)
        if frame.package and frame.package not in NOT_CALLERS
        if frame.package != "ray" or "vllm" in frame.file
    )
    return list(dict.fromkeys(map(distribution_of, packages)))


def callers(case: Case, failure: Failure, only_runnable: bool = False) -> Iterator[Caller]:
    """Yield the user's `--client`, or the likeliest releases of the packages that the report shows."""
    if case.client:
        is_runnable = find_runnable(find_client(case.client, Path())) is not None
        if is_runnable or not only_runnable:
            yield Caller(case.client, is_runnable=is_runnable)
        return
    framed = projects_in(failure)
    for project in (framed or _named(case, failure))[:MAX_PROJECTS]:
        is_runnable = project in drivers() and not drivers()[project].is_route
        if only_runnable and not is_runnable:
            continue
        for version in case.releases.of(project).versions:
            if _is_the_package(project, version, failure, bool(framed)):
                source = f"{project}=={version}"
                yield Caller(source, project, version, bool(framed), is_runnable=is_runnable)


def _named(case: Case, failure: Failure) -> list[str]:
    """Return the clients that the report names, unless its own script or a server is the caller."""
    packages = [frame.package for frame in failure.frames if frame.package not in CARRIERS]
    is_script = failure.is_raised_by_reporter or packages[:2] == [None, "vllm"]
    return [] if is_script or case.report.uses_server else case.report.clients


def _is_the_package(project: str, version: str, failure: Failure, has_frames: bool) -> bool:
    """Return whether the release has a file of the traceback, and is not just a namesake."""
    if (pick_wheel(sources.published(project)[version]).size or 0) > MAX_WHEEL_BYTES:
        return False
    names = sources.tree(project, version).names
    return not has_frames or any(frame.file in names for frame in failure.frames)
