"""Published sources, read file by file from their wheels."""

import ast
import functools
import re

from packaging.version import Version

from vllm_compat.core.files import decode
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
    return decode(files.read(file), "replace") if file in files.names else ""


@functools.lru_cache(maxsize=32)
def syntax(source: str) -> ast.Module | None:
    try:
        return parse_source(source)
    except (SyntaxError, ValueError, RecursionError):
        return None


@functools.cache
def files_with(project: str, version: str, *texts: str) -> tuple[str, ...]:
    """Return the Python files that have any of these texts, those with the most first."""
    wanted = [text.encode() for text in texts]
    contents = _contents(project, version) if wanted else {}
    counts = {path: sum(text in data for text in wanted) for path, data in contents.items()}
    return tuple(sorted((path for path in counts if counts[path]), key=lambda path: -counts[path]))


@functools.lru_cache(maxsize=READERS + 4)
def _contents(project: str, version: str) -> dict[str, bytes]:
    files = tree(project, version)
    return {path: files.read(path) for path in files.names if path.endswith(".py")}


def files_defining(project: str, version: str, name: str) -> list[str]:
    """Return the files with a top-level class or function of this name."""
    definition = re.compile(rf"(?m)^(?:class|def|async def) {re.escape(name)}\b")
    files = files_with(project, version, name)
    return [file for file in files if definition.search(text(project, version, file))]


@functools.cache
def spells(project: str, version: str, name: str) -> bool:
    """Return whether any file has this word. Shallow files, with the public names, go first."""
    files = sorted(tree(project, version).names, key=lambda file: file.count("/"))
    texts = (text(project, version, file) for file in files if file.endswith(".py"))
    return any(name in source and re.search(rf"\b{re.escape(name)}\b", source) for source in texts)
