"""Changes of environment that may mend a cell: other versions of transformers, the client or vLLM."""

import dataclasses
import itertools
import shlex
from collections.abc import Iterator
from typing import Any

from packaging.version import Version

from vllm_compat.checks.change import Change
from vllm_compat.checks.context import Context
from vllm_compat.inputs.runnable_clients import published
from vllm_compat.matrix.cells import Cell
from vllm_compat.runtime.environments.environment import Request
from vllm_compat.runtime.index import selection
from vllm_compat.runtime.index.builds.build import requirement

# A pin is a thin layer, so it is cheap. Steps double, as a needed version can be far off.
TRANSFORMERS_STEPS = (1, 2, 4, 8, 16)


def stock_pins(request: Request, context: Context) -> Iterator[Change]:
    """Yield changes that go back from the user's pins to the libraries of the release's time."""
    if not request.transformers and request.resolve == "release":
        return
    stock = dataclasses.replace(request, transformers=None, resolve="release")
    environment = context.environment(stock)
    version = environment.pins["transformers"]
    has_moved = context.environment(request).pins.get("transformers") != version
    culprit = "transformers" if has_moved else None
    if has_moved:
        # One pin is all that someone who installed today needs, if it is enough.
        pinned = dataclasses.replace(request, transformers=version)
        back = stock if request.resolve == "release" else pinned
        yield _use("transformers", version, culprit, environment=back)
    if request.resolve != "release" or not has_moved:
        cutoff, vllm = environment.cutoff, shlex.quote(requirement(request.vllm))
        dating = f"--exclude-newer {cutoff}" if cutoff else "--resolution lowest-direct"
        yield Change(
            f"Use transformers {version}, and the other libraries of the release's time.",
            cell={"environment": stock},
            install=f"uv pip install --reinstall {dating} {vllm} transformers=={version}",
            culprit=culprit,
        )


def later_transformers(request: Request, context: Context) -> Iterator[Change]:
    installed = Version(context.environment(request).packages["transformers"])
    later = [v for v in selection.select("transformers", ["minors"]) if Version(v) > installed]
    for step in TRANSFORMERS_STEPS:
        for version in later[step - 1 : step]:
            pinned = dataclasses.replace(request, transformers=version)
            yield _use("transformers", version, environment=pinned)


def neighbours(cell: Cell, count: int) -> Iterator[Change]:
    """Yield the `count` nearest releases of the client, and then of vLLM."""
    runnable, request = cell.runnable, cell.environment
    if runnable and runnable.driver and runnable.version and not runnable.is_route:
        name = runnable.driver.distribution
        # A source tree differs from the release of its own number, so that one counts too.
        same = [runnable.version] if runnable.path else []
        for version in [*same, *_nearest(name, runnable.version, "all")][:count]:
            other = published(runnable.driver, version)
            yield _use(name, version, runnable=other, environment=other.beside(request))
    for version in _nearest("vllm", request.vllm, "minors")[:count]:
        moved = dataclasses.replace(request, vllm=version, transformers=None, resolve="release")
        yield _use("vllm", version, environment=moved)


def _use(package: str, version: str, culprit: str | None = None, **cell: Any) -> Change:
    install = f"pip install {package}=={version}"
    return Change(f"Use {package} {version}.", cell=cell, install=install, culprit=culprit)


def _nearest(project: str, version: str, among: str) -> list[str]:
    """Return the other versions, nearest first, with two later ones for each earlier one.

    Support is not monotonic, so both directions are tried.
    """
    versions = selection.select(project, [among])
    later = [v for v in versions if Version(v) > Version(version)]
    earlier = [v for v in reversed(versions) if Version(v) < Version(version)]
    steps = itertools.zip_longest(later[::2], later[1::2], earlier)
    return [v for step in steps for v in step if v]
