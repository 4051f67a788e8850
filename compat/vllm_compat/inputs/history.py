"""Find which releases of vLLM or transformers have a name, by reading their sources.

A name may come, go and come back, so no release is judged by its neighbours.
"""

import concurrent.futures
import functools
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from packaging.version import Version

from vllm_compat.core import cache
from vllm_compat.core.files import digest
from vllm_compat.core.ranges import as_ranges
from vllm_compat.runtime.index import selection
from .trees import SourceTree, release_tree

T = TypeVar("T")
READERS = 8
SEARCHED = {"vllm": "all", "transformers": ">=4.36"}


class History(Generic[T]):
    """What `look` finds in each release of a project. A release is read only when it is needed."""

    def __init__(self, project: str, look: Callable[[str], T | None]) -> None:
        self.project, self.releases, self.look = project, searched(project), functools.cache(look)

    @functools.cached_property
    def found(self) -> dict[str, T]:
        """What was found, by release, oldest first."""
        return {v: found for v, found in read_each(self.releases, self.look).items() if found}

    @property
    def ranges(self) -> str:
        return as_ranges(self.found, self.releases)

    def first_after(self, release: str | None) -> str | None:
        """Return the first later release that has it, or for None the first of all."""
        return self._first(v for v in self.releases if not release or Version(v) > Version(release))

    def last_before(self, release: str | None) -> str | None:
        """Return the last earlier release that has it, or for None the last of all."""
        earlier = (v for v in self.releases[::-1] if not release or Version(v) < Version(release))
        return self._first(earlier)

    def gone_after(self, release: str) -> str | None:
        """Return the first later release from which on no release has it."""
        last = max(map(Version, [release, *self.found]))
        return next((v for v in self.releases if Version(v) > last), None)

    def stays_from(self, release: str) -> bool:
        """Return whether this release and every later one have it."""
        return all(v in self.found for v in self.releases if Version(v) >= Version(release))

    def _first(self, releases: Iterable[str]) -> str | None:
        ordered = list(releases)
        batches = (ordered[at : at + READERS] for at in range(0, len(ordered), READERS))
        looked = (pair for batch in batches for pair in read_each(batch, self.look).items())
        return next((release for release, found in looked if found), None)


def releases_with(
    name: str, has: Callable[[str, str], bool], project: str = "vllm"
) -> History[bool]:
    """Return which releases have this flag, variable, architecture, parser or model type.

    `has(release, name)` reads one release for that kind of name, as `architectures.has` does.
    """
    return History(project, lambda release: has(release, name))


def searched(project: str) -> list[str]:
    """Return the releases that a history covers, oldest first."""
    return selection.select(project, [SEARCHED.get(project, "all")])


def read_each(releases: Iterable[str], look: Callable[[str], T]) -> dict[str, T]:
    """Call `look` on each release, several at a time, since most of the time goes to downloads."""
    wanted = list(dict.fromkeys(releases))
    with concurrent.futures.ThreadPoolExecutor(READERS) as pool:
        return dict(zip(wanted, pool.map(look, wanted), strict=True))


@functools.cache
def names_read_by(reader: Callable[[SourceTree], Iterable[str]], release: str) -> frozenset[str]:
    """Return the names that `reader` finds in a vLLM release.

    They are kept on disk, since a history would parse a hundred releases in every run.
    """
    key = f"names-{digest(reader.__module__, reader.__name__, release, cache.harness_digest())}"
    return frozenset(cache.kept("sources", key, lambda: sorted(reader(release_tree(release)))))
