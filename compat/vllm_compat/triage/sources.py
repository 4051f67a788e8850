"""Published sources, read file by file from their wheels."""

import ast
import functools
import re

from packaging.version import Version

from vllm_compat.inputs.history import READERS
from vllm_compat.inputs.trees import IndexTree, parse_source, pick_wheel
from vllm_compat.runtime.index import projects

# Older releases of vLLM cannot be read or run.
OLDEST = {"vllm": Version("0.4.2"), "transformers": Version("4.36")}


def published(project: str) -> dict[str, projects.Release]:
    """Return the releases that have wheels, oldest first."""
    return {
        str(version): release
        for version, release in projects.releases(project).items()
        if release.wheels and version >= OLDEST.get(project, version)
    }


def current(project: str) -> list[str]:
    """Return the published releases that are neither yanked nor pre-releases."""
    releases = published(project).items()
    return [name for name, r in releases if not (r.yanked or r.version.is_prerelease)]


def tree(project: str, version: str) -> IndexTree:
    return _tree(pick_wheel(projects.releases(project)[Version(version)]))


# A tree keeps what it has downloaded.
_tree = functools.lru_cache(maxsize=2 * READERS)(IndexTree)


def text(project: str, version: str, file: str) -> str:
    """Return the file's text, which is empty where the release has no such file."""
    files = tree(project, version)
    return files.read(file).decode(errors="replace") if file in files.names else ""


@functools.lru_cache(maxsize=32)
def syntax(source: str) -> ast.Module | None:
    try:
        return parse_source(source)
    except (SyntaxError, ValueError, RecursionError):
        return None


def files_defining(project: str, version: str, name: str) -> list[str]:
    """Return the files with a top-level class or function of this name."""
    files = tree(project, version)
    definition = re.compile(rf"(?m)^(?:class|def|async def) {re.escape(name)}\b".encode())
    contents = ((file, files.read(file)) for file in files.names if file.endswith(".py"))
    return [file for file, data in contents if name.encode() in data and definition.search(data)]


@functools.cache
def spells(project: str, version: str, name: str) -> bool:
    """Return whether any file has this word. Shallow files, with the public names, go first."""
    files, word = tree(project, version), re.compile(rf"\b{re.escape(name)}\b".encode())
    ordered = sorted(files.names, key=lambda file: file.count("/"))
    contents = (files.read(file) for file in ordered if file.endswith(".py"))
    return any(name.encode() in data and word.search(data) for data in contents)
