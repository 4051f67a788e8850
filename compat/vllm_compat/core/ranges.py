"""Write a set of releases briefly, such as "0.5.3 to 0.8.5, 0.11.0"."""

import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from packaging.version import Version


@dataclass(frozen=True)
class Ranges:
    """Writes ranges that span nothing but the releases that they are given."""

    # Each pair is a release and the next one that was published.
    neighbours: Collection[tuple[str, str]]

    def write(self, chosen: Iterable[str]) -> str:
        runs: list[list[str]] = []
        for version in sorted(set(chosen), key=Version):
            if runs and (runs[-1][-1], version) in self.neighbours:
                runs[-1].append(version)
            else:
                runs.append([version])
        return ", ".join(f"{run[0]} to {run[-1]}" if run[2:] else ", ".join(run) for run in runs)


def as_ranges(chosen: Iterable[str], among: Iterable[str]) -> str:
    """Describe `chosen` as runs of neighbours within `among`, which must be every published release.

    A report knows only the releases that ran, and so uses `Results.ranges`.
    """
    wanted = set(chosen)
    return Ranges(set(itertools.pairwise(sorted({*among, *wanted}, key=Version)))).write(wanted)
