"""What changed between two releases. `page/comparing.js` draws the same sections."""

import json
import re
from collections.abc import Iterator

from packaging.version import Version

from vllm_compat.core.errors import UsageError
from vllm_compat.core.ranges import as_ranges
from vllm_compat.inputs.flag_defaults import meaning_of
from . import answers
from .answers import LABELS, Line
from .records import KINDS, UNCOMPARED, Table
from .search import Match

_RELEASE = r"\s*v?(latest|\d+(?:\.\d+)*(?:\.post\d+)?)?\s*"
PAIR = rf"^(?=\s*[\dvl]){_RELEASE}\.\.{_RELEASE}$"
TITLES = ("Removed", "Changed defaults", "Verdicts that changed", "New")
# The worst first.
ORDER = ("fail", "unsupported", "untested", UNCOMPARED, "pass")
NOTHING = "None."
YOUR_OWN = "To see what of this touches your repository, run this in it:"


def releases_in(table: Table, text: str) -> tuple[str, str] | None:
    """Return the two releases of `A..B`, or None for any other text. An empty B is the newest."""
    if not ((found := re.match(PAIR, text)) and found[1]):
        return None
    by_version = {Version(release): release for release in table.releases}
    ends = [table.releases[-1] if end in (None, "latest") else end for end in found.groups()]
    if unknown := [end for end in ends if Version(end) not in by_version]:
        raise UsageError(
            f"The table has no release {unknown[0]}; it has {table.releases[0]} to "
            f"{table.releases[-1]}, as recorded on {table.date}."
        )
    return by_version[Version(ends[0])], by_version[Version(ends[1])]


def between(table: Table, old: str, new: str) -> dict[str, list[Line]]:
    """Return the lines of each section, by its title."""
    parts = (_only(table, old, new), _defaults(table, old, new), _verdicts(table, old, new))
    sections = zip(TITLES, (*parts, _only(table, new, old, with_successors=False)), strict=True)
    return {title: [*lines] or [Line("", NOTHING)] for title, lines in sections}


def _only(table: Table, one: str, other: str, with_successors: bool = True) -> Iterator[Line]:
    """Yield the names that `one` has and `other` lacks, by kind, those with a successor first."""
    for kind in KINDS:
        names = table.names_of(kind, one) - table.names_of(kind, other)
        rest = []
        for name in sorted(names, key=lambda name: (name.lower(), name)):
            is_negation = name.startswith("--no-") and f"--{name[5:]}" in names
            if is_negation or other in answers.not_recorded(table, Match(kind, name)):
                continue
            if with_successors and (new := answers.successor(table, Match(kind, name), other)):
                yield Line(kind, f"{name} -> {new}")
            else:
                rest.append(name)
        yield from [Line(kind, ", ".join(rest))] * bool(rest)


def _defaults(table: Table, old: str, new: str) -> Iterator[Line]:
    if not {old, new} <= {*table.parsed}:
        yield Line("", no_defaults(table))
        return
    before, after = table.defaults_of(old), table.defaults_of(new)
    for flag in sorted(before.keys() & after.keys(), key=str.lower):
        pair = before[flag], after[flag]
        if meaning_of(json.loads(pair[0])) != meaning_of(json.loads(pair[1])):
            yield Line("", f"{flag}: {' -> '.join(map(answers.shown_default, pair))}")


def no_defaults(table: Table) -> str:
    return f"Not known: they are recorded for {as_ranges(table.parsed, table.releases)}."


def no_verdicts(table: Table) -> str:
    return f"Not known: architectures were run on {', '.join(table.runs)}."


def _verdicts(table: Table, old: str, new: str) -> Iterator[Line]:
    if not {old, new} <= table.runs.keys():
        yield Line("", no_verdicts(table))
        return
    before, after = table.runs[old].verdicts, table.runs[new].verdicts
    changed = [
        name for name in after if name in before and before[name].status != after[name].status
    ]
    for name in sorted(changed, key=lambda name: (ORDER.index(after[name].status), name.lower())):
        was, now = before[name], after[name]
        why = f". {answers.details(now)[0].text}" if now.status in ORDER[:3] else ""
        yield Line(LABELS[now.status], f"{name} (before: {LABELS[was.status]}){why}")
