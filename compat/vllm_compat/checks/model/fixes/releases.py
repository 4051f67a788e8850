"""The nearest other versions of transformers, the client and vLLM, as cells to try."""

import dataclasses
import itertools
from collections.abc import Iterator

from packaging.version import Version

from vllm_compat.core.results import Outcome
from vllm_compat.inputs.runnable_clients import published
from vllm_compat.matrix.cells import Cell
from vllm_compat.runtime.environments.environment import Environment
from vllm_compat.runtime.index import selection

# A pin is a thin layer, so it is cheap. Steps double, as a needed version can be far off.
TRANSFORMERS_STEPS = (1, 2, 4, 8, 16)


def pins(cell: Cell, outcome: Outcome, used: Environment) -> Iterator[tuple[Cell, str]]:
    """Yield the cell with later transformers, if a finding points there, and that package's name."""
    if not any(f.layer == "transformers" or f.details.get("tokenizer") for f in outcome.findings):
        return
    installed = used.packages["transformers"]
    later = [
        v for v in selection.select("transformers", ["minors"]) if Version(v) > Version(installed)
    ]
    for step in TRANSFORMERS_STEPS:
        for version in later[step - 1 : step]:
            yield with_environment(cell, transformers=version), "transformers"


def neighbours(cell: Cell, count: int) -> Iterator[tuple[Cell, str]]:
    """Yield the cell with the `count` nearest releases of the client, and then of vLLM."""
    runnable = cell.runnable
    if runnable and runnable.driver and not runnable.is_route:
        name = runnable.driver.distribution
        if runnable.version:
            # A source tree differs from the release of its own number, so that one counts too.
            own = [runnable.version] if runnable.path else []
            for version in [*own, *_nearest(name, runnable.version, "all")][:count]:
                other = published(runnable.driver, version)
                moved = dataclasses.replace(
                    cell, runnable=other, environment=other.beside(cell.environment)
                )
                yield moved, name
    for version in _nearest("vllm", cell.environment.vllm, "minors")[:count]:
        yield with_environment(cell, vllm=version, transformers=None, resolve="release"), "vllm"


def _nearest(project: str, version: str, among: str) -> list[str]:
    """Support is not monotonic, so this walks outwards, two steps on for each step back."""
    versions = selection.select(project, [among])
    later = [v for v in versions if Version(v) > Version(version)]
    earlier = [v for v in reversed(versions) if Version(v) < Version(version)]
    steps = itertools.zip_longest(later[::2], later[1::2], earlier)
    return [v for step in steps for v in step if v]


def with_environment(cell: Cell, **changes: str | None) -> Cell:
    request = dataclasses.replace(cell.environment, **changes)  # type: ignore[arg-type]
    return dataclasses.replace(cell, environment=request)
