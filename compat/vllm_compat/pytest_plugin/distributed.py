"""Under pytest-xdist: keep an environment's cells together, and carry files between machines."""

import base64
import dataclasses
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from vllm_compat.checks.registry import CHECKS
from vllm_compat.core.files import digest
from vllm_compat.matrix.cells import Needs
from vllm_compat.run.session import Judged
from .invocation import RELEASE_ID

CELL = re.compile(r"(?:^|::)vllm-compat::([\w-]+)\[.*(vllm [^,\]]+)\]$")


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_make_scheduler(config: pytest.Config, log: Any) -> Any:
    """Return a scheduler that keeps a release on one worker, unless the user chose a `--dist` mode."""
    if config.getoption("dist") != "load":
        return None
    from xdist.scheduler import LoadScopeScheduling

    class ByRelease(LoadScopeScheduling):  # type: ignore[misc]
        def _split_scope(self, nodeid: str) -> str:
            if release := RELEASE_ID.search(nodeid):
                return f"vllm {release[1]}"
            if not (cell := CELL.search(nodeid)):
                return nodeid
            return "source" if CHECKS[cell[1]].needs is Needs.SOURCES else cell[2]

    return ByRelease(config, log)


def pack(position: int, judged: Judged, with_files: bool) -> str:
    """Serialize a verdict with its files, since the controller may not share the worker's disk."""
    sources = judged.outcome.copies.values() if with_files else ()
    files = {source: base64.b64encode(Path(source).read_bytes()).decode() for source in sources}
    return json.dumps([position, dataclasses.asdict(judged), files])


def unpack(payload: str, scratch: Callable[[], Path]) -> tuple[int, Judged]:
    position, data, files = json.loads(payload)
    judged = Judged.from_json(data)
    for name, source in judged.outcome.copies.items():
        if source in files:
            here = scratch() / digest(files[source])
            here.write_bytes(base64.b64decode(files[source]))
            judged.outcome.copies[name] = str(here)
    return position, judged
