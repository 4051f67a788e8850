"""Follow a piece of source through a project's releases, also where it moves to another file."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from vllm_compat.inputs.history import History, searched
from . import sources

T = TypeVar("T")
# Given a release and one of its files, what that file has.
Look = Callable[[str, str], T | None]
# Given a release, the files that are worth a look. This reads all of its source.
Search = Callable[[str], Iterable[str]]
MAX_MOVES = 4
SAMPLES = {"vllm": 8, "transformers": 3}


def samples(project: str) -> list[str]:
    """Return a few releases across the project's life, newest first."""
    releases = searched(project)[::-1]
    return releases[:: -(-len(releases) // SAMPLES.get(project, 1))]


def trace(
    project: str, files: Iterable[str], look: Look[T], search: Search | None = None
) -> History[T]:
    """Look at these files in every release. Where the trail ends, search for where it has moved."""
    paths, known, tried = list(files), dict[str, T](), set[str]()

    def in_release(release: str) -> T | None:
        names = sources.tree(project, release).names
        found = (look(release, path) for path in paths if path in names)
        return known.get(release) or next(filter(None, found), None)

    having = History(project, in_release)
    for _ in range(MAX_MOVES):
        ends = [v for v in _beside(having) if v not in tried] if search else []
        elsewhere = ((v, path) for v in ends if search for path in search(v) if path not in paths)
        if not (moved := dict.fromkeys(path for v, path in elsewhere if look(v, path))):
            break
        tried.update(ends)
        known.update(having.found)
        paths += moved
        having = History(project, in_release)
    return having


def _beside(having: History[Any]) -> Iterator[str]:
    """Yield the releases that lack it and are next to one that has it."""
    for at, release in enumerate(having.releases):
        neighbours = having.releases[max(at - 1, 0) : at + 2]
        if release not in having.found and having.found.keys() & neighbours:
            yield release


def trace_pattern(
    project: str, files: Iterable[str], pattern: str = "", search: Search | None = None
) -> History[str]:
    """Return the releases in which one of these files matches the pattern, each with that file."""

    def look(release: str, path: str) -> str | None:
        return path if re.search(pattern, sources.text(project, release, path)) else None

    return trace(project, files, look, search)


def trace_name(
    project: str, name: str, reported: str | None, siblings: Sequence[str] = ()
) -> History[str]:
    """Return the releases that have this name as a string or a class, each with its file.

    With `siblings` of its kind, only their folders count, since a word like "openai" is everywhere.
    """
    telling = [text for other in sorted(siblings, key=len)[-3:] for text in _spellings(other)]

    def search(release: str) -> list[str]:
        folders = set(map(posixpath.dirname, sources.files_with(project, release, *telling)))
        found = sources.files_with(project, release, *_spellings(name))
        return [p for p in found if not folders or posixpath.dirname(p) in folders][:MAX_MOVES]

    starts = [*filter(None, [reported]), *samples(project)]
    files = next(filter(None, map(search, starts)), [])
    return trace_pattern(project, files, "|".join(map(re.escape, _spellings(name))), search)


def _spellings(name: str) -> tuple[str, ...]:
    return f'"{name}"', f"'{name}'", f"class {name}(", f"class {name}:"
