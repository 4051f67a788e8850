"""Choose a Python and a full set of pins for a release."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

import tomli
from packaging import tags
from packaging.specifiers import SpecifierSet
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from .. import uv
from ..errors import HarnessError, Unsupported, Untested
from ..index import projects, settings
from .environment import NEVER_INSTALL, Request

# Dependencies that ship with a release sometimes reach the index a little after it.
GRACE = timedelta(days=3)
OLDEST_PYTHON = 9
# The one Python that has wheels for every release so far, for when dates are unknown.
SAFE_PYTHON = 11


@dataclass(frozen=True)
class Resolution:
    kind: str
    cutoff: str | None
    pins: dict[str, str]
    sizes: dict[str, int]
    later: list[str]


def python_request(release: projects.Release) -> str:
    """This interpreter if the release supports it, or else a range for uv to find or fetch."""
    # Compiled dependencies trail a new Python (3.N is from October 2011 + N) by about a year.
    newest = (
        (release.uploaded - timedelta(days=273)).year - 2012 if release.uploaded else SAFE_PYTHON
    )
    usable = [minor for minor in range(OLDEST_PYTHON, 30) if _has_wheel(release, minor)]
    if not usable:
        raise Untested(f"vLLM {release.version} has no official wheel for this platform.")
    usable = [minor for minor in usable if minor <= newest] or usable[:1]
    if sys.version_info.minor in usable:
        return sys.executable
    return f">=3.{usable[0]},<3.{usable[-1] + 1}"


def _has_wheel(release: projects.Release, minor: int) -> bool:
    supported = {*tags.cpython_tags((3, minor), [f"cp3{minor}"]), *tags.compatible_tags((3, minor))}
    return any(
        f"3.{minor}.0" in SpecifierSet(wheel.requires_python or "")
        and supported & parse_wheel_filename(wheel.filename)[3]
        for wheel in release.wheels
    )


def resolve(request: Request, release: projects.Release, python: Path) -> Resolution:
    folder = python.parent.parent
    # Old releases import setuptools without declaring it.
    wanted = [f"vllm=={request.vllm}", "setuptools"]
    cutoff = None
    if request.resolve == "today":
        kind, options = "today", []
    elif release.uploaded:
        cutoff = _timestamp(release.uploaded + GRACE)
        kind, options = "release", ["--exclude-newer", cutoff]
    else:
        # The oldest transformers that a release allows is close to the one it was made with.
        wanted = [wanted[0], "setuptools>=77,<80", "transformers"]
        kind, options = "lowest", ["--resolution", "lowest-direct"]
    packages = stock = _compile(folder, python, wanted, options, HarnessError)
    if request.transformers:
        # uv keeps the pins of the lock file that is already there, wherever it can.
        options = options if kind == "lowest" else []
        wanted.append(f"transformers=={request.transformers}")
        pinned = projects.releases("transformers")[Version(request.transformers)]
        if cutoff and pinned.uploaded:
            options = ["--exclude-newer", max(cutoff, _timestamp(pinned.uploaded + GRACE))]
        packages = _compile(folder, python, wanted, options, Unsupported)
    pins = {name: package["version"] for name, package in packages.items()}
    sizes = {name: _size(package) for name, package in packages.items()}
    later = [name for name in pins if stock.get(name, {}).get("version") != pins[name]]
    return Resolution(kind, cutoff, pins, sizes, later)


def _compile(
    folder: Path, python: Path, wanted: list[str], options: list[str], conflict: type[Exception]
) -> dict[str, Any]:
    lock, overrides = folder / "pylock.toml", folder / "overrides.txt"
    overrides.write_text(NEVER_INSTALL)
    # uv splits this one argument at spaces, so it goes as a URL.
    arguments = [
        "--python",
        str(python),
        "--only-binary",
        "vllm",
        "--overrides",
        overrides.as_uri(),
    ]
    result = uv.run(
        *("pip", "compile", "-", "--no-header", "-o", str(lock), *arguments, *options),
        stdin="\n".join(wanted),
        settings=settings.configured().uv_environment,
    )
    if result.returncode:
        kind = conflict if "No solution found" in result.stderr else HarnessError
        names = " with ".join(requirement for requirement in wanted if "==" in requirement)
        raise kind(f"Cannot install {names}: {uv.complaint(result)}")
    return {package["name"]: package for package in tomli.loads(lock.read_text())["packages"]}


def _size(package: dict[str, Any]) -> int:
    files = package.get("wheels") or [package.get("sdist", {})]
    return int(max(file.get("size", 0) for file in files))


def _timestamp(moment: datetime) -> str:
    return moment.astimezone(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
