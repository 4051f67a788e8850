"""Choose a Python and a full set of pins for a release."""

import re
import shutil
import sys
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

import tomli
from packaging import tags
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename

from vllm_compat.core.errors import HarnessError, Unsupported, Untested
from .. import uv
from ..index import projects, settings
from ..index.builds.build import KNOWN, is_folder, requirement
from .environment import NEVER_INSTALL, Environment, Request
from .lean import lean_pins

# Dependencies that ship with a release sometimes reach the index a little after it.
GRACE = timedelta(days=3)
OLDEST_PYTHON = 9
# The one Python that has wheels for every release so far, for when dates are unknown.
SAFE_PYTHON = 11
LOCK = "pylock.toml"


@dataclass(frozen=True)
class Resolution:
    kind: str
    cutoff: str | None
    pins: dict[str, str]
    sizes: dict[str, int]
    later: list[str]


def python_request(release: projects.Release) -> str:
    """Return this interpreter if the release supports it, or else a range for uv to find or fetch."""
    # Compiled dependencies trail a new Python (3.N is from October 2011 + N) by about a year.
    uploaded = release.uploaded
    newest = (uploaded - timedelta(days=273)).year - 2012 if uploaded else SAFE_PYTHON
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


def resolve(request: Request, release: projects.Release, python: Path, is_lean: bool) -> Resolution:
    kind, cutoff, wanted = _terms(request, release)
    options = _options(kind, cutoff)
    try:
        packages = _lock(request, python, wanted, options, HarnessError)
    except HarnessError:
        if not (cutoff and request.vllm in KNOWN):
            raise
        cutoff, options = None, []  # A build may ask for something newer than its number suggests.
        packages = _lock(request, python, wanted, options, HarnessError)
    pins = _pins(packages)
    if is_lean:
        pins = lean_pins(pins, _required_by(request, python, wanted, options, pins), pins)
    return Resolution(kind, cutoff, pins, {name: _size(packages[name]) for name in pins}, [])


def resolve_layer(
    request: Request, release: projects.Release, python: Path, base: Environment, is_lean: bool
) -> Resolution:
    """Add pins and extras to `base`, moving as few of its pins as possible."""
    kind, _, wanted = _terms(request, release)
    cutoff = base.cutoff
    wanted += request.extras
    dates = [request.extras_date and datetime.fromisoformat(request.extras_date)]
    if request.transformers:
        wanted.append(f"transformers=={request.transformers}")
        dates.append(projects.release("transformers", request.transformers).uploaded)
    latest = cutoff and max([cutoff, *(timestamp(date + GRACE) for date in dates if date)])
    # uv keeps the pins of the lock file that is already there, wherever it can.
    base_lock = Path(base.python).parents[1] / LOCK
    shutil.copyfile(base_lock, python.parent.parent / LOCK)
    stock, options = _pins(read_lock(base_lock)), _options(kind, latest)
    try:
        packages = _lock(request, python, wanted, options, Unsupported)
    except Unsupported:
        if not (latest and request.extras) or request.extras_date:
            raise
        options = []  # Undated source may be newer.
        packages = _lock(request, python, wanted, options, Unsupported)
    pins = _pins(packages)
    later = [name for name, version in pins.items() if stock.get(name) != version]
    if is_lean:
        pins = lean_pins(pins, _required_by(request, python, wanted, options, pins), stock)
    added = {name: pin for name, pin in pins.items() if name in later or name not in base.packages}
    sizes = {name: _size(packages[name]) for name in added}
    return Resolution(kind, cutoff, added, sizes, [name for name in later if name in added])


def _terms(request: Request, release: projects.Release) -> tuple[str, str | None, list[str]]:
    """Return the kind of resolution, its cutoff, and the requirements."""
    # Old releases import setuptools without declaring it.
    wanted = [to_install(request.vllm), "setuptools"]
    if request.resolve == "today":
        return "today", None, wanted
    if release.uploaded:
        return "release", timestamp(release.uploaded + GRACE), wanted
    # The oldest transformers that a release allows is close to the one it was made with.
    return "lowest", None, [wanted[0], "setuptools>=77,<80", "transformers"]


def to_install(version: str) -> str:
    """Return the requirement for a release or build. A folder is laid over the release before it."""
    return requirement(KNOWN[version].base if is_folder(version) else version)


def _options(kind: str, cutoff: str | None) -> list[str]:
    if kind == "lowest":
        return ["--resolution", "lowest-direct"]
    return ["--exclude-newer", cutoff] if cutoff else []


def _pins(packages: dict[str, Any]) -> dict[str, str]:
    return {name: package["version"] for name, package in packages.items()}


def _lock(
    request: Request, python: Path, wanted: list[str], options: list[str], conflict: type[Exception]
) -> dict[str, Any]:
    lock = python.parent.parent / LOCK
    _compile(request, python, wanted, ["-o", str(lock), *options], conflict)
    return read_lock(lock)


def _required_by(
    request: Request, python: Path, wanted: list[str], options: list[str], pins: dict[str, str]
) -> dict[str, set[str]]:
    """Return the packages that require each pin, which a lock file does not say."""
    listing = python.parent.parent / "requirements.txt"
    listing.write_text("".join(f"{name}=={version}\n" for name, version in pins.items()))
    options = ["-o", str(listing), "--annotation-style", "line", *options]
    _compile(request, python, wanted, options, HarnessError)
    lines = re.findall(r"(?m)^([\w.-]+)==\S+\s+# via (.*)", listing.read_text(encoding="utf-8"))
    asked = {canonicalize_name(re.split(r"[^\w.-]", text)[0]) for text in wanted}
    return {name: set(via.split(", ")) for name, via in lines if name not in asked}


def _compile(
    request: Request, python: Path, wanted: list[str], options: list[str], conflict: type[Exception]
) -> None:
    overrides = python.parent.parent / "overrides.txt"
    overrides.write_text(NEVER_INSTALL)
    config = {}
    if is_folder(request.vllm):
        build = KNOWN[request.vllm]
        own = {"name": "vllm", "version": build.base, "requires-dist": build.requires}
        config["dependency-metadata"] = [own]
    result = uv.run(
        *("pip", "compile", "-", "--no-header", "--python", python, "--only-binary", "vllm"),
        # uv splits this one argument at spaces, so it goes as a URL.
        *("--overrides", overrides.as_uri(), *options),
        stdin="\n".join(wanted),
        settings=settings.configured().uv_environment,
        config=config,
    )
    if result.returncode:
        # A package that the index lacks or withholds is no conflict.
        words = " ".join(result.stderr.split())
        is_absent = re.search(r"not found in|could not be queried|returned a 40", words)
        kind = conflict if "No solution found" in result.stderr and not is_absent else HarnessError
        names = " with ".join([f"vllm=={request.vllm}", *(r for r in wanted[1:] if "==" in r)])
        raise kind(f"Cannot install {names}: {uv.complaint(result)}")


def read_lock(lock: Path) -> dict[str, Any]:
    packages = tomli.loads(lock.read_text(encoding="utf-8"))["packages"]
    return {package["name"]: package for package in packages}


def _size(package: dict[str, Any]) -> int:
    files = package.get("wheels") or [package.get("sdist", {})]
    return int(max(file.get("size", 0) for file in files))


def timestamp(moment: datetime) -> str:
    return moment.astimezone(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
