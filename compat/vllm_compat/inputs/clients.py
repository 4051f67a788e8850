"""A client as the user named it. Its source is read here, and never built or run."""

import contextlib
import dataclasses
import email
import functools
import operator
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet

from vllm_compat.core import cache, processes
from vllm_compat.core.errors import HarnessError, UsageError, suggesting
from vllm_compat.core.files import building, decode, digest, missing_path, write_atomically
from vllm_compat.runtime.index import access, http, projects, selection
from .client_files import ClientFiles, files_in
from .trees import LocalTree, SourceTree, pick_wheel, unpack_sources

WELL_KNOWN = ("ms-swift", "llamafactory", "trl", "lm-eval", "verl", "openrlhf")
DECLARING_FILES = (
    "pyproject.toml",
    "setup.py",
    "setup.cfg",
    "requirements*.txt",
    "requirements/*.txt",
)
VLLM_REQUIREMENT = re.compile(
    r"""(?m)(?:^[ \t]*|["'])(vllm(?:\[[\w, -]*\])?\s*[<>=!~]=?[\w.*+,<>=!~ ]*)"""
)
GIT_SECONDS = 600
# Named like a client, though it is part of vLLM.
ASYNC_ENGINE = "async-engine"


@dataclass(frozen=True, eq=False)
class Client:
    source: str
    tree: SourceTree
    declared: SpecifierSet | None
    requirement: str | None = None
    folder: Path | None = None  # Where its files are, if they are the user's own.
    location: Path | None = None  # The folder, wheel or script that it is run from.
    listing: ClientFiles = dataclasses.field(default_factory=ClientFiles)

    @functools.cached_property
    def fingerprint(self) -> str:
        keys = [self.tree.content_key(name) for name in sorted(self.tree.names)]
        return digest(str(self.declared), keys, self.listing.left_out, self.listing.unread)


def find_client(source: str, relative_to: Path) -> Client:
    if source.startswith("git+"):
        return _from_git(source)
    if source == ASYNC_ENGINE:
        return Client(source, LocalTree({}), None)
    path = relative_to / os.path.expanduser(source)
    if os.path.isdir(path):
        found = files_in(path)
        tree, declared = LocalTree(found.files), _declared_in_folder(path)
        return Client(source, tree, declared, folder=path, location=path, listing=found)
    if os.path.isfile(path):
        if path.suffix == ".whl":
            return _from_wheel(source, path, None)
        if path.name.endswith((".tar.gz", ".zip")):
            raise UsageError(f"{source!r} is an archive; unpack it and name the folder.")
        tree, declared = LocalTree({path.name: path}), _declared_in_files([path])
        return Client(source, tree, declared, folder=path.parent, location=path)
    if re.search(r"[/\\]|^[.~]|\.(py|ipynb|whl)$", source):
        raise missing_path("client", path)
    return _from_index(source)


def _from_index(source: str) -> Client:
    try:
        wanted = Requirement(source)
    except InvalidRequirement:
        raise UsageError(
            f"The client {source!r} is neither a path nor a requirement such as 'trl==0.25.0'."
        ) from None
    if not any(release.wheels for release in projects.releases(wanted.name).values()):
        problem = f"The client {source!r} is neither a path nor a project with wheels on the index"
        raise suggesting(problem, wanted.name, [*WELL_KNOWN, "openai", ASYNC_ENGINE, *os.listdir()])
    exact = re.fullmatch(r"==([^,*=]+)", str(wanted.specifier))
    spec = exact[1] if exact else str(wanted.specifier) or "latest"
    version = selection.select(wanted.name, [spec])[-1]
    file = pick_wheel(projects.release(wanted.name, version))
    path = cache.section("sources") / f"client-{digest(file.url)}.whl"
    if not path.exists():
        if (data := http.fetch(file.url, operator.attrgetter("content"))) is None:
            raise HarnessError(f"The package index lists {file.filename} but does not serve it.")
        write_atomically(path, data)
    return _from_wheel(source, path, f"{wanted.name}=={version}")


def _from_wheel(source: str, path: Path, requirement: str | None) -> Client:
    files = unpack_sources(path)
    records = [files.pop(name) for name in list(files) if name.endswith("/METADATA")]
    lines = [line for record in records for line in required_by(record)]
    return Client(source, LocalTree(files), _declared(lines), requirement, location=path)


def _from_git(source: str) -> Client:
    url, ref = source.removeprefix("git+"), "HEAD"
    host, slash, path = url.partition("://")[2].partition("/")
    if "@" in path:
        path, _, ref = path.partition("@")
        url = f"{url.partition('://')[0]}://{host}{slash}{path}"
    shown = f"git+{access.without_password(url)}" + ("" if ref == "HEAD" else f"@{ref}")
    if not url.startswith(("https://", "http://", "ssh://", "file://")):
        raise UsageError(f"{shown!r} must have the form git+https://host/repository@ref.")
    with tempfile.TemporaryDirectory() as scratch:
        # Links are checked out as text, so none can lead to a file outside.
        git = ["git", "-C", scratch, "-c", "core.symlinks=false"]
        steps = (["init"], ["fetch", "--depth=1", "--", url, ref], ["checkout", "FETCH_HEAD"])
        variables = {**os.environ, "GIT_TERMINAL_PROMPT": "0", "GIT_LFS_SKIP_SMUDGE": "1"}
        for step in steps:
            try:
                ran = processes.run([*git, *step], variables=variables, seconds=GIT_SECONDS)
            except (FileNotFoundError, subprocess.TimeoutExpired):
                raise HarnessError(
                    f"Cannot fetch {shown!r}: git is missing or did not finish."
                ) from None
            if ran.returncode:
                cause = ran.stderr.strip().partition("\n")[0].replace(url, shown)
                raise UsageError(f"Cannot fetch {shown!r} ({cause}).")
        found = files_in(Path(scratch))
        files = {name: file.read_bytes() for name, file in found.files.items()}
        client = Client(shown, LocalTree(files), _declared_in_folder(Path(scratch)), listing=found)
        kept = cache.section("sources") / f"git-{client.fingerprint}"
        with building(kept) as partial:
            if partial:
                no_history = shutil.ignore_patterns(".git")
                shutil.copytree(scratch, partial, ignore=no_history, dirs_exist_ok=True)
        return dataclasses.replace(client, location=kept)


def _declared_in_folder(folder: Path) -> SpecifierSet | None:
    for record in folder.glob("*.dist-info/METADATA"):
        return _declared(required_by(record.read_bytes()))
    return _declared_in_files(
        file for name in DECLARING_FILES for file in sorted(folder.glob(name))
    )


def _declared_in_files(files: Iterable[Path]) -> SpecifierSet | None:
    texts = (decode(file.read_bytes(), "replace") for file in files)
    return _declared(line for text in texts for line in VLLM_REQUIREMENT.findall(text))


def _declared(lines: Iterable[str]) -> SpecifierSet | None:
    """Return the range of vLLM releases that these requirements ask for."""
    ranges = (r.specifier for r in parse_requirements(lines) if r.name.lower() == "vllm")
    return next(filter(None, ranges), None)


def required_by(metadata: bytes) -> list[str]:
    """Return the requirements in a distribution's METADATA file."""
    return email.message_from_bytes(metadata).get_all("Requires-Dist", [])


def parse_requirements(lines: Iterable[object]) -> Iterator[Requirement]:
    """Yield the lines that are valid requirements, and pass over the others."""
    for line in lines:
        with contextlib.suppress(InvalidRequirement):
            yield Requirement(line.strip() if isinstance(line, str) else "")
