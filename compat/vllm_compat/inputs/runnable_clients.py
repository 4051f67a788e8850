"""Work out how a client is run, and what has to be installed for it."""

import contextlib
import dataclasses
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from vllm_compat.core import cache
from vllm_compat.core.errors import UsageError
from vllm_compat.core.files import building, decode, read_text
from vllm_compat.runtime.environments.environment import Request
from vllm_compat.runtime.index import projects
from . import drivers
from .clients import ASYNC_ENGINE, Client, parse_requirements, required_by
from .trees import DATA_FOLDER, MAX_ARCHIVE_BYTES, open_wheel

# A script that reads this variable has asked to be run with the model that it names.
MODEL_VARIABLE = "VLLM_COMPAT_MODEL"
VERSION_LINE = re.compile(r"""(?m)^(?:__version__|VERSION)\s*=\s*["']([^"']+)["']""")
SCRIPT_BLOCK = re.compile(r"(?ms)^# /// script$\n(.*?)^# ///$")


@dataclass(frozen=True)
class RunnableClient:
    """A client that can be run. Without a driver, `path` is the user's own script."""

    driver: drivers.Driver | None
    requirements: tuple[str, ...] = ()
    published: str | None = None
    # The package's folder, where it does not come from the index.
    path: Path | None = None
    # Its release, or the one that its source grew from.
    version: str | None = None

    def beside(self, release: Request) -> Request:
        if release.python or not self.requirements:
            return release
        return dataclasses.replace(release, extras=self.requirements, extras_date=self.published)

    @property
    def is_route(self) -> bool:
        return self.driver is not None and self.driver.is_route


def find_runnable(client: Client) -> RunnableClient | None:
    """Work out how to run the client. None if it can only be read."""
    if client.source == ASYNC_ENGINE:
        return RunnableClient(drivers.async_engine())
    if client.requirement:
        name, _, version = client.requirement.partition("==")
        driver = drivers.drivers().get(canonicalize_name(name))
        if driver and driver.is_route and canonicalize_name(client.source) == driver.distribution:
            return RunnableClient(driver)  # vLLM brings an openai of its own date.
        return published(driver, version) if driver else None
    if client.location is None:
        return None
    if client.location.is_file() and client.location.suffix != ".whl":
        text = read_text(client.location, "script")
        if MODEL_VARIABLE not in text:
            return None
        requirements = _valid(_script_requirements(text, client.source))
        return RunnableClient(None, requirements, path=client.location.absolute())
    for driver in drivers.drivers().values():
        for prefix in ("", "src/"):
            if f"{prefix}{driver.package}/__init__.py" in client.tree.names:
                root = _unpacked(client)
                return _from_source(driver, root, root / prefix / driver.package)
    return None


def published(driver: drivers.Driver, version: str) -> RunnableClient:
    uploaded = projects.release(driver.distribution, version).uploaded
    date = uploaded.isoformat() if uploaded else None
    return RunnableClient(driver, (f"{driver.distribution}=={version}",), date, version=version)


def _from_source(driver: drivers.Driver, root: Path, package: Path) -> RunnableClient:
    """Return the client with its source's requirements, or else those of the release it grew from."""
    releases = [v for v, r in projects.releases(driver.distribution).items() if r.wheels]
    version = _version_in(package)
    earlier = [release for release in releases if version is None or release <= version]
    origin = published(driver, str(earlier[-1])) if earlier else RunnableClient(driver)
    if declared := _valid(declared_requirements(root)):
        date = origin.published if version in releases else None
        return RunnableClient(driver, declared, date, package, origin.version)
    return dataclasses.replace(origin, path=package)


def _version_in(package: Path) -> Version | None:
    for pattern in ("version.py", "_version.py", "__init__.py", "*/env.py", "cli.py"):
        for file in package.glob(pattern):
            if found := VERSION_LINE.search(decode(file.read_bytes(), "replace")):
                with contextlib.suppress(InvalidVersion):
                    return Version(found[1])
    return None


def project_table(root: Path) -> dict[str, Any]:
    file = root / "pyproject.toml"
    return _toml(read_text(file, "project file"), str(file)) if file.is_file() else {}


def declared_requirements(root: Path) -> list[str]:
    for record in root.glob("*.dist-info/METADATA"):
        return required_by(record.read_bytes())
    project = project_table(root).get("project")
    listed = project.get("dependencies") if isinstance(project, dict) else None
    if listed and isinstance(listed, list):
        return listed
    return list(requirement_lines(root / "requirements.txt", depth=3))


def requirement_lines(path: Path, depth: int) -> Iterator[str]:
    if not (depth and os.path.isfile(path)):
        return
    for line in read_text(path, "requirements").splitlines():
        if line.startswith("-r "):
            yield from requirement_lines(path.parent / line[3:].strip(), depth - 1)
        else:
            yield line.partition("#")[0]


def _script_requirements(text: str, name: str) -> list[str]:
    block = re.sub(r"(?m)^# ?", "", found[1]) if (found := SCRIPT_BLOCK.search(text)) else ""
    listed = _toml(block, f"The script block of {name!r}").get("dependencies")
    return listed if isinstance(listed, list) else []


def _toml(text: str, place: str) -> dict[str, Any]:
    try:
        return tomli.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{place} is not valid TOML ({error}).") from None


def _valid(lines: list[str]) -> tuple[str, ...]:
    """Return the requirements to install: no optional ones, no addresses, and not vLLM.

    vLLM's release is the matrix's to choose.
    """
    needed = (r for r in parse_requirements(lines) if "extra" not in str(r.marker) and not r.url)
    return tuple(str(r) for r in needed if r.name.lower() != "vllm")


def _unpacked(client: Client) -> Path:
    assert client.location is not None
    if client.location.is_dir():
        return client.location.absolute()
    folder = cache.section("sources") / f"unpacked-{client.fingerprint}"
    with building(folder) as partial:
        if partial:
            with open_wheel(client.location) as wheel:
                if sum(member.file_size for member in wheel.infolist()) > MAX_ARCHIVE_BYTES:
                    raise UsageError(f"{client.source!r} is too large to unpack.")
                for member in wheel.infolist():
                    member.filename = DATA_FOLDER.sub("", member.filename) or member.filename
                    wheel.extract(member, partial)
    return folder


def copy_package(runnable: RunnableClient, folder: Path) -> None:
    """Copy the client's package into `folder`, so that no bytecode is written into the user's."""
    if runnable.driver and runnable.path:
        ignored = shutil.ignore_patterns("__pycache__", ".*")
        shutil.copytree(runnable.path, folder / runnable.path.name, ignore=ignored)
