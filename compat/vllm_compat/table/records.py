"""The table as it is shipped, in `table.json`."""

import itertools
import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from packaging.version import Version

from vllm_compat.core.files import write_atomically

SHIPPED = Path(__file__).with_name("table.json")
ARCHITECTURE, FLAG, VARIABLE = "architecture", "server flag", "variable"
TOOL_PARSER, REASONING_PARSER = "tool parser", "reasoning parser"
REQUEST_FIELD, REPLY_FIELD = "request field", "reply field"
KINDS = (ARCHITECTURE, FLAG, VARIABLE, TOOL_PARSER, REASONING_PARSER, REQUEST_FIELD, REPLY_FIELD)
# A status beside a cell's: a pass without a right answer to compare with.
UNCOMPARED = "uncompared"
# In the place of a successor, where the last notice says that the server does the same without it.
NOT_NEEDED = "nothing"


@dataclass(frozen=True)
class Verdict:
    """How an architecture's miniature fared on one release."""

    status: str
    # Why it failed or has no verdict, or else what the pass covers.
    reason: str
    code: str = ""
    fix: str = ""
    flags: str = ""  # Those that the fix needs.
    is_verified: bool = False
    warnings: tuple[str, ...] = ()


@dataclass
class Run:
    """All of one release's architectures."""

    date: str
    evidence: str
    transformers: str
    verdicts: dict[str, Verdict] = field(default_factory=dict)


@dataclass(frozen=True)
class Listing:
    """What vLLM's examples, tables of models and recipes say of one hub id."""

    architectures: tuple[str, ...] = ()
    # The rest is from its recipe, or from the guide to tool calls.
    tool_parser: str = ""
    reasoning_parser: str = ""
    least_release: str = ""


@dataclass
class Table:
    date: str = ""  # When the sources were last read.
    releases: list[str] = field(default_factory=list)
    # By kind and name, the releases that have it.
    names: dict[str, dict[str, list[str]]] = field(default_factory=lambda: {k: {} for k in KINDS})
    runs: dict[str, Run] = field(default_factory=dict)
    # The releases whose flags are those of their real parser. The others' are read from the source.
    parsed: list[str] = field(default_factory=list)
    # By flag and by its default as JSON, the releases that have that default.
    defaults: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    # By flag, variable or field: what took its place in the first release without it.
    successors: dict[str, str] = field(default_factory=dict)
    models: dict[str, Listing] = field(default_factory=dict)

    def set_names(self, kind: str, release: str, names: Collection[str]) -> None:
        """Make these the release's names of that kind."""
        place_release(self.names[kind], release, names)

    def names_of(self, kind: str, release: str) -> set[str]:
        return {name for name, having in self.names[kind].items() if release in having}

    def defaults_of(self, release: str) -> dict[str, str]:
        values = ((flag, *pair) for flag, by in self.defaults.items() for pair in by.items())
        return {flag: value for flag, value, having in values if release in having}

    def verdicts_on(self, architecture: str) -> dict[str, Verdict]:
        found = ((release, run.verdicts.get(architecture)) for release, run in self.runs.items())
        return {release: verdict for release, verdict in found if verdict}


def place_release(by_name: dict[str, list[str]], release: str, names: Collection[str]) -> None:
    """List the release under these names and no others. A name without releases goes."""
    for name in {*by_name, *names}:
        having = {*by_name.get(name, ())} - {release} | ({release} if name in names else set())
        by_name[name] = sorted(having, key=Version)
        if not having:
            del by_name[name]


def load(path: Path = SHIPPED) -> Table:
    data = json.loads(path.read_bytes())
    releases = data["releases"]
    places = {release: place for place, release in enumerate(releases)}

    def unpacked(ranges: str) -> list[str]:
        ends = (span.split("..") for span in ranges.split())
        return [v for end in ends for v in releases[places[end[0]] : places[end[-1]] + 1]]

    names = {kind: {n: unpacked(ranges) for n, ranges in data[kind].items()} for kind in KINDS}
    table = Table(data["date"], releases, names, {v: Run(**run) for v, run in data["runs"].items()})
    table.parsed, table.successors = unpacked(data.get("parsed", "")), data.get("successors", {})
    for flag, by_value in data.get("defaults", {}).items():
        table.defaults[flag] = {value: unpacked(ranges) for value, ranges in by_value.items()}
    for model, listing in data.get("models", {}).items():
        table.models[model] = Listing(tuple(listing.pop("architectures", ())), **listing)
    for architecture, groups in data["verdicts"].items():
        for group in groups:
            chosen, warnings = group.pop("vllm").split(), tuple(group.pop("warnings", ()))
            for release in chosen:
                table.runs[release].verdicts[architecture] = Verdict(**group, warnings=warnings)
    return table


def save(table: Table, path: Path = SHIPPED) -> None:
    """Write the table with one line a name, so that a new release changes few."""

    def packed(having: list[str]) -> str:
        groups = itertools.groupby(table.releases, key=set(having).__contains__)
        spans = (list(span) for is_there, span in groups if is_there)
        return " ".join(f"{span[0]}..{span[-1]}" if span[1:] else span[0] for span in spans)

    table.runs = {release: table.runs[release] for release in sorted(table.runs, key=Version)}
    architectures = {name for run in table.runs.values() for name in run.verdicts}
    sections: dict[str, dict[str, Any]] = {
        "runs": {
            release: {"date": run.date, "evidence": run.evidence, "transformers": run.transformers}
            for release, run in table.runs.items()
        },
        **{kind: {n: packed(v) for n, v in sorted(table.names[kind].items())} for kind in KINDS},
        "defaults": {
            flag: {value: packed(having) for value, having in sorted(by_value.items())}
            for flag, by_value in sorted(table.defaults.items())
        },
        "successors": dict(sorted(table.successors.items())),
        "models": {model: _filled(listing) for model, listing in sorted(table.models.items())},
        "verdicts": {name: _grouped(table.verdicts_on(name)) for name in sorted(architectures)},
    }
    parts = [f'"date": "{table.date}"', f'"releases": {json.dumps(table.releases)}']
    parts.append(f'"parsed": "{packed(table.parsed)}"')
    for title, section in sections.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
        parts.append(f'"{title}": {{\n' + ",\n".join(lines) + "\n}")
    write_atomically(path, "{\n" + ",\n".join(parts) + "\n}\n")


def by_verdict(verdicts: dict[str, Verdict]) -> dict[Verdict, list[str]]:
    grouped: dict[Verdict, list[str]] = {}
    for release, verdict in verdicts.items():
        grouped.setdefault(verdict, []).append(release)
    return grouped


def _grouped(verdicts: dict[str, Verdict]) -> list[dict[str, Any]]:
    return [
        {"vllm": " ".join(releases), **_filled(verdict)}
        for verdict, releases in by_verdict(verdicts).items()
    ]


def _filled(record: Verdict | Listing) -> dict[str, Any]:
    return {key: value for key, value in asdict(record).items() if value}
