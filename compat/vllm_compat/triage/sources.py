"""Published sources, read file by file from their wheels."""

import ast
import concurrent.futures
import functools
import re
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from packaging.version import Version

from vllm_compat.checks.signature.domain import outlines
from vllm_compat.core.files import decode
from vllm_compat.inputs.trees import IndexTree, pick_wheel
from vllm_compat.runtime.index import projects, selection

T = TypeVar("T")
DOWNLOADS = 8
# Some Pythons' parsers fail when two threads are in them.
PARSING = threading.Lock()
# Older releases of vLLM cannot be read or run.
OLDEST = {"vllm": Version("0.4.2"), "transformers": Version("4.36")}


def published(project: str) -> dict[str, projects.Release]:
    """The releases that have wheels, oldest first."""
    return {
        str(version): release
        for version, release in projects.releases(project).items()
        if release.wheels and version >= OLDEST.get(project, version)
    }


def current(project: str) -> list[str]:
    releases = published(project).items()
    return [name for name, r in releases if not (r.yanked or r.version.is_prerelease)]


def every(project: str) -> list[str]:
    """Like `current`, with vLLM's earliest releases too, whose text can still be searched."""
    return selection.select(project, ["all"]) if project == "vllm" else current(project)


def tree(project: str, version: str) -> IndexTree:
    return _tree(pick_wheel(projects.releases(project)[Version(version)]))


# A tree keeps what it has downloaded.
_tree = functools.lru_cache(maxsize=2 * DOWNLOADS)(IndexTree)


def text(project: str, version: str, file: str) -> str | None:
    files = tree(project, version)
    return decode(files.read(file), "replace") if file in files.names else None


@functools.lru_cache(maxsize=32)
def syntax(source: str) -> ast.Module | None:
    try:
        with PARSING:
            return outlines.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return None


def each(versions: Iterable[str], look: Callable[[str], T]) -> dict[str, T]:
    wanted = list(dict.fromkeys(versions))
    with concurrent.futures.ThreadPoolExecutor(DOWNLOADS) as pool:
        return dict(zip(wanted, pool.map(look, wanted), strict=True))


def files_defining(project: str, version: str, name: str) -> list[str]:
    """The files with a top-level class or function of this name."""
    files = tree(project, version)
    definition = re.compile(rf"(?m)^(?:class|def|async def) {re.escape(name)}\b".encode())
    contents = ((file, files.read(file)) for file in files.names if file.endswith(".py"))
    return [file for file, data in contents if name.encode() in data and definition.search(data)]


@functools.cache
def spells(project: str, version: str, name: str) -> bool:
    """Whether any file has this word. The shallow files, which have the public names, go first."""
    files, word = tree(project, version), re.compile(rf"\b{re.escape(name)}\b".encode())
    ordered = sorted(files.names, key=lambda file: file.count("/"))
    contents = (files.read(file) for file in ordered if file.endswith(".py"))
    return any(name.encode() in data and word.search(data) for data in contents)
