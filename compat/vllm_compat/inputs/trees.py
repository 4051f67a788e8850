"""Python sources, wherever they lie: in a folder, a wheel on disk, or a wheel on the index."""

import ast
import contextlib
import errno
import hashlib
import re
import subprocess
import threading
import warnings
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Protocol

from vllm_compat.core.errors import HarnessError, UsageError
from vllm_compat.runtime.index import projects
from vllm_compat.runtime.index.builds.build import KNOWN, is_folder, is_from_compiling, release_of
from vllm_compat.runtime.index.wheels import MAX_MEMBER_BYTES, UNREADABLE_ARCHIVE, RemoteWheel
from .client_files import SHEBANG, files_in

SOURCE_SUFFIXES = (".py", ".pyi", ".so")
DATA_FOLDER = re.compile(r"^[^/]+\.data/(?:purelib|platlib)/")
MAX_ARCHIVE_BYTES = 2**30
FIND_VLLM = "import importlib.util; print(importlib.util.find_spec('vllm').origin)"
# Python 3.11 cannot parse in two threads at once.
_parsing = threading.Lock()


class SourceTree(Protocol):
    @property
    def names(self) -> Collection[str]:
        """Posix paths of sources and compiled modules."""

    @property
    def downloaded(self) -> int: ...

    def read(self, name: str) -> bytes: ...

    def content_key(self, name: str) -> str:
        """A key that is equal for files of equal content."""


class LocalTree:
    """Files on disk, or their contents."""

    downloaded = 0

    def __init__(self, files: dict[str, Path] | dict[str, bytes]) -> None:
        self._files = files
        self.names: Collection[str] = files.keys()

    def read(self, name: str) -> bytes:
        file = self._files[name]
        return file if isinstance(file, bytes) else file.read_bytes()

    def content_key(self, name: str) -> str:
        content = b""
        with contextlib.suppress(OSError):  # Whoever reads it reports that.
            content = b"" if name.endswith(".so") else self.read(name)
        return hashlib.sha256(name.encode(errors="replace") + content).hexdigest()[:24]


class IndexTree(RemoteWheel):
    """A wheel's sources, under the names that they have once it is installed."""

    def _members(self) -> dict[str, Any]:
        return {
            DATA_FOLDER.sub("", name) if ".data/" in name else name: member
            for name, member in super()._members().items()
            if name.endswith(SOURCE_SUFFIXES)
        }


class FolderTree(LocalTree):
    """A source folder of vLLM. What only compiling makes is read from the release before it."""

    def __init__(self, files: dict[str, bytes], base: SourceTree) -> None:
        super().__init__({n: text for n, text in files.items() if n.endswith(SOURCE_SUFFIXES)})
        self._base = base
        self.names = dict.fromkeys([*self.names, *filter(is_from_compiling, base.names)])

    def read(self, name: str) -> bytes:
        return super().read(name) if name in self._files else self._base.read(name)

    def content_key(self, name: str) -> str:
        return super().content_key(name) if name in self._files else self._base.content_key(name)


def pick_wheel(release: projects.Release) -> projects.IndexFile:
    """Choose the Linux wheel, since all of a release's wheels share their Python sources."""
    return max(
        release.wheels, key=lambda w: ("x86_64" in w.filename and "linux" in w.filename, w.filename)
    )


def release_tree(version: str) -> SourceTree:
    """Return the sources of a vLLM release or build."""
    wheel = _wheel_of(version)
    return FolderTree(KNOWN[version].files, wheel) if is_folder(version) else wheel


def _wheel_of(version: str) -> IndexTree:
    return IndexTree(pick_wheel(release_of(version)))


def parse_source(source: str | bytes) -> ast.Module:
    with _parsing, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Such as of an invalid escape in somebody's string.
        return ast.parse(source)


def fetch_listing(version: str) -> int:
    """Put the release's list of files in the cache, and return the bytes that this took."""
    tree = _wheel_of(version)
    if not tree.is_listed and "vllm/__init__.py" in tree.names:
        tree.read("vllm/__init__.py")
    return tree.downloaded


def installed_tree(python: str) -> SourceTree:
    found = subprocess.run(
        [python, "-c", FIND_VLLM], capture_output=True, text=True, cwd="/", check=False
    )
    origin = Path(found.stdout.rstrip("\n").rpartition("\n")[2])
    # A folder that an uninstall left behind has no origin, and would name the working directory.
    if found.returncode or origin.name != "__init__.py":
        raise HarnessError(f"Cannot find vLLM's files for {python!r}.")
    return LocalTree({f"vllm/{name}": path for name, path in files_in(origin.parent).files.items()})


@contextlib.contextmanager
def open_wheel(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except UNREADABLE_ARCHIVE as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UsageError(f"{path.name!r} is not a readable wheel.") from None


def unpack_sources(wheel: Path) -> dict[str, bytes]:
    """Return a wheel's sources by name. They stay in memory, so no name ever becomes a path."""

    def is_wanted(member: zipfile.ZipInfo) -> bool:
        if ".data/scripts/" in member.filename:
            with archive.open(member) as script:
                return bool(SHEBANG.match(script.readline(200)))
        return member.filename.endswith((".py", ".pyi", ".ipynb", ".dist-info/METADATA"))

    with open_wheel(wheel) as archive:
        wanted = list(filter(is_wanted, archive.infolist()))
        sizes = [member.file_size for member in wanted]
        if sum(sizes) > MAX_ARCHIVE_BYTES or max(sizes, default=0) > MAX_MEMBER_BYTES:
            raise UsageError(f"The sources in {wheel.name!r} are too large to read.")
        return {DATA_FOLDER.sub("", member.filename): archive.read(member) for member in wanted}
