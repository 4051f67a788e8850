"""Read a checkout or an unpacked source package of vLLM. Nothing in it is run here."""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version
from pathspec import GitIgnoreSpec

from vllm_compat.core import processes
from vllm_compat.core.errors import UsageError
from vllm_compat.core.files import digest, read_text
from .. import projects
from .build import COMPILED, Build, around, is_from_compiling

REQUIREMENT_FILES = ("requirements/cuda.txt", "requirements-cuda.txt")
# Compiled kernels from an index of their own, which vLLM's wheels do not ask for either.
NOT_REQUIRED = re.compile(r"flashinfer[-_](cubin|jit[-_]cache)")
VERSION_FILE = "vllm/_version.py"
MAX_BYTES = 2**30


def read(folder: Path) -> Build:
    listed = [folder / name for name in REQUIREMENT_FILES if (folder / name).is_file()]
    if not (listed and (folder / "vllm/__init__.py").is_file()):
        raise UsageError(
            f"{str(folder)!r} is not vLLM's source: it needs vllm/ and {REQUIREMENT_FILES[0]}."
        )
    stamps = tuple(_stamps(folder))
    if sum(size for _, size, _ in stamps) > MAX_BYTES:
        raise UsageError(f"The package in {str(folder)!r} is over {MAX_BYTES >> 30} GiB.")
    return _build(folder, _version(folder), tuple(_requirements(listed[0], set())), stamps)


def _stamps(folder: Path) -> Iterator[tuple[str, int, int]]:
    """Yield the path, size and time of change of each source file in the package.

    What an earlier compile left behind is no source, and may be of any age.
    """
    listing = folder / ".gitignore"
    lines = read_text(listing, "file").splitlines() if listing.is_file() else []
    ignored = GitIgnoreSpec.from_lines(lines)
    for parent, folders, names in os.walk(folder / "vllm"):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for path in (Path(parent, name) for name in sorted(names)):
            name = path.relative_to(folder).as_posix()
            is_left = name.endswith(COMPILED) or (
                is_from_compiling(name) and ignored.match_file(name)
            )
            if not is_left and name != VERSION_FILE and path.is_file():
                yield name, (status := path.stat()).st_size, status.st_ctime_ns


@functools.lru_cache(maxsize=8)
def _build(
    folder: Path,
    version: Version,
    requires: tuple[str, ...],
    stamps: tuple[tuple[str, int, int], ...],
) -> Build:
    try:
        files = {name: (folder / name).read_bytes() for name, *_ in stamps}
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename!r}: {error.strerror}.") from None
    contents = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    label = str(Version(f"{version}+folder.{digest(folder, requires, contents)[:8]}"))
    # Compiling writes this file, and one that lies in a checkout may be of any earlier commit.
    files[VERSION_FILE] = (
        f"__version__ = version = {str(version)!r}\n"
        f"__version_tuple__ = version_tuple = {version.release!r}\n"
    ).encode()
    before, after = around(label)
    shared = digest(folder, requires, after and after.version)[:8]
    name = f"{before.version}+folder.{shared}"
    return Build(label, folder.as_uri(), name, files=files, requires=requires)


def _version(folder: Path) -> Version:
    """Return the number that vLLM would give itself, from git or the package's own record.

    A checkout without tags is taken to follow the newest release.
    """
    with contextlib.suppress(OSError, InvalidVersion):
        if (folder / ".git").exists():
            command = ["git", "describe", "--tags", "--long", "--match", "v[0-9]*"]
            described = processes.run(command, cwd=str(folder)).stdout
            if found := re.fullmatch(r"(.+)-(\d+)-g\w+\s*", described):
                return _after(Version(found[1]), int(found[2]))
    with contextlib.suppress(OSError, InvalidVersion):
        if stated := re.search(rb"(?m)^Version: ([\w.]+)", (folder / "PKG-INFO").read_bytes()):
            return Version(stated[1].decode())
    return _after(max(projects.releases("vllm"), default=Version("0")), 1)


def _after(tag: Version, commits: int) -> Version:
    if not commits:
        return Version(tag.public)
    if tag.pre:
        return Version(f"{tag.base_version}{tag.pre[0]}{tag.pre[1] + 1}.dev{commits}")
    return Version(f"{tag.major}.{tag.minor}.{tag.micro + 1}.dev{commits}")


def _requirements(file: Path, seen: set[Path]) -> Iterator[str]:
    """Yield the requirements of a file and of those that it includes, as vLLM's `setup.py` does."""
    seen.add(file.resolve())
    for number, line in enumerate(read_text(file, "requirements file").splitlines(), 1):
        text = re.sub(r"(^|\s)#.*", "", line).strip()
        if included := re.fullmatch(r"(?:-r|--requirement)[\s=]*(.+)", text):
            if (other := file.parent / included[1]).resolve() not in seen:
                yield from _requirements(other, seen)
        elif text and not text.startswith("-") and not NOT_REQUIRED.match(text):
            try:
                yield str(Requirement(text))
            except InvalidRequirement:
                raise UsageError(f"{file}:{number}: {text!r} is not a requirement.") from None
