"""The project whose own tests run on each release: where they are, and what they require."""

import ast
import email
import functools
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from vllm_compat_worker.protocol import EACH_VLLM
from .client_files import files_in
from .clients import parse_requirements
from .runnable_clients import declared_requirements, project_table, requirement_lines
from .trees import parse_source

TESTING = ("test", "tests", "testing")
REQUIREMENT_FILES = re.compile(r"(requirements[-_/.]tests?|tests?[-_/]requirements)\.txt")
# The release is the run's to choose, and the plugin stays outside.
NEVER = ("vllm", "vllm-compat")
BUILD_FILES = ("pyproject.toml", "setup.py", "setup.cfg")


@dataclass(frozen=True, eq=False)
class Suite:
    root: Path  # pytest's root folder.
    cwd: Path
    arguments: list[str]  # For pytest, inside an environment.
    options: dict[str, Any] = field(default_factory=dict)
    plugins: tuple[str, ...] = ()
    # If any, they take the place of what the project declares for its tests.
    requirements: tuple[str, ...] = ()
    # The files that name the marker.
    marking: tuple[Path, ...] = ()
    imports_from_cwd: bool = False  # As under `python -m pytest`.

    @property
    def marks_directly(self) -> bool:
        """Whether only test files name the marker. A conftest.py may mark the tests of any file."""
        return all(path.match("test_*.py") or path.match("*_test.py") for path in self.marking)

    @functools.cached_property
    def project(self) -> Path | None:
        """The nearest folder, from the root upwards and within its repository, that can be installed."""
        for folder in (self.root, *self.root.parents):
            table = project_table(folder)
            if table.keys() & {"project", "build-system"} or (folder / "setup.py").is_file():
                return folder
            if (folder / ".git").exists():
                break
        return None

    def needs(self, installed: Path | None) -> tuple[str, ...]:
        """Return what the tests require. `installed` has the project's metadata, if it was built."""
        folder = self.project or self.root
        records = installed.glob("*.dist-info/METADATA") if installed else ()
        messages = [email.message_from_bytes(record.read_bytes()) for record in records]
        lines = [line for message in messages for line in message.get_all("Requires-Dist", [])]
        lines += [] if messages else declared_requirements(folder)
        lines += [*self.plugins, *(self.requirements or _declared_for_tests(folder))]
        left_out = [*NEVER, *(canonicalize_name(message["Name"]) for message in messages)]
        extras = ("",) if self.requirements else TESTING
        return tuple(sorted({"pytest>=8", *_needed(lines, extras, left_out)}))


@dataclass(frozen=True)
class ProjectTest:
    suite: Suite
    name: str  # Its node id, without the release.
    following: str | None = None  # The test that runs next, and may share its fixtures.


def is_within(name: str, place: str) -> bool:
    """Whether a node id lies in a folder, file, class or parametrized function."""
    return place in (name, ".") or name.startswith((f"{place}::", f"{place}/", f"{place}["))


def files_marking(root: Path) -> tuple[Path, ...]:
    """Return the files whose source names the marker, so that a project without one installs nothing."""
    files = (path for path in files_in(root).files.values() if path.suffix == ".py")
    return tuple(path for path in files if os.access(path, os.R_OK) and _marks(path.read_bytes()))


def _marks(source: bytes) -> bool:
    if EACH_VLLM.encode() not in source:
        return False
    try:
        nodes = list(ast.walk(parse_source(source)))
    except (SyntaxError, ValueError):
        return True  # pytest will say what is wrong with it.
    given = (value for node in nodes if isinstance(node, ast.Call) for value in node.args)
    names = [
        *(getattr(node, "attr", None) for node in nodes),
        *(getattr(argument, "value", None) for argument in given),
    ]
    return EACH_VLLM in names


def _declared_for_tests(folder: Path) -> Iterator[str]:
    yield from _in_groups(project_table(folder).get("dependency-groups", {}), TESTING)
    for file in (path for pattern in ("*.txt", "*/*.txt") for path in sorted(folder.glob(pattern))):
        if REQUIREMENT_FILES.fullmatch(file.relative_to(folder).as_posix()):
            yield from requirement_lines(file, depth=3)


def _in_groups(groups: Any, names: Iterable[str], depth: int = 5) -> Iterator[str]:
    for entry in (entry for name in names for entry in groups.get(name, ())):
        if isinstance(entry, str):
            yield entry
        elif depth and "include-group" in entry:
            yield from _in_groups(groups, [entry["include-group"]], depth - 1)


def _needed(lines: list[str], extras: tuple[str, ...], left_out: list[str]) -> Iterator[str]:
    for requirement in parse_requirements(lines):
        if (marker := requirement.marker) and "extra" in str(marker):
            if not any(marker.evaluate({"extra": extra}) for extra in extras):
                continue
            requirement.marker = None
        if canonicalize_name(requirement.name) not in left_out:
            yield str(requirement)
