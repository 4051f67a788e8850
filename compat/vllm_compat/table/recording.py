"""Bring the table up to date, and hold it against fresh runs."""

import contextlib
import random
import re
from collections.abc import Callable, Iterator
from datetime import date
from pathlib import Path

from packaging.version import Version

from vllm_compat.checks.context import Context
from vllm_compat.core.errors import NoVerdict
from vllm_compat.core.results import Results
from vllm_compat.core.settings import Settings
from vllm_compat.inputs import advice, architectures, parsers, server_options
from vllm_compat.inputs.models import ARCH_PREFIX
from vllm_compat.inputs.requests import fields
from vllm_compat.inputs.trees import SourceTree, release_tree
from vllm_compat.run.output import Output
from vllm_compat.run.planning import plan
from vllm_compat.run.session import Session
from vllm_compat.runtime.index import selection
from . import model_lists, real_parsers, verdicts
from .records import (
    ARCHITECTURE,
    FLAG,
    REASONING_PARSER,
    REPLY_FIELD,
    REQUEST_FIELD,
    TOOL_PARSER,
    VARIABLE,
    Table,
)

Say = Callable[[str], None]
# Runs of these stay, however old. Of the others, the latest do, which keeps the file small.
ALWAYS_KEPT = ("0.8.5", "0.11.0")
LATEST_KEPT = 10
READ_DIRECTLY = re.compile(rb"""(?:environ\.get\(|getenv\()\s*['"](VLLM_\w+)['"]""")
# By content key. Most files are the same in many releases.
_variables_by_file: dict[str, set[str]] = {}


def release_names(version: str) -> dict[str, set[str]]:
    """Return the release's names by kind, from the readers that the checks use.

    The table also has the variables that are read outside `envs.py`, which takes the whole source.
    """
    tree = release_tree(version)
    return {
        ARCHITECTURE: architectures.registered(tree),
        FLAG: set(server_options.flags_in(tree)),
        VARIABLE: server_options.variables_in(tree).union(*_read_directly(tree)),
        TOOL_PARSER: set(parsers.names_in("tool", version)),
        REASONING_PARSER: set(parsers.names_in("reasoning", version)),
        REQUEST_FIELD: {
            name for one in fields.CLASSES for name in fields.declared_by(version, one)
        },
        REPLY_FIELD: set(fields.declared_by(version, "reply")),
    }


def _read_directly(tree: SourceTree) -> Iterator[set[str]]:
    for path in (path for path in tree.names if path.endswith(".py")):
        if (key := tree.content_key(path)) not in _variables_by_file:
            _variables_by_file[key] = set(map(bytes.decode, READ_DIRECTLY.findall(tree.read(path))))
        yield _variables_by_file[key]


def read_sources(table: Table, say: Say) -> None:
    """Add the releases that the table lacks."""
    for release in selection.select("vllm", ["all"]):
        if release not in table.releases:
            say(f"vLLM {release}: reading its source")
            table.releases = sorted([*table.releases, release], key=Version)
            for kind, names in release_names(release).items():
                table.set_names(kind, release, names)
            add_field_successors(table, release)
            model_lists.record(table, release)
            table.date = str(date.today())


def add_field_successors(table: Table, release: str) -> None:
    for before in table.releases[: table.releases.index(release)][-1:]:
        for kind in (REQUEST_FIELD, REPLY_FIELD):
            declared = table.names_of(kind, release)
            for name in table.names_of(kind, before) - declared:
                if _is_deprecated(before, name) and (new := advice.field_successor(name, declared)):
                    table.successors[name] = new


def _is_deprecated(release: str, field: str) -> bool:
    """Without a notice beside the field, another field only happens to share a word with it."""
    tree, notice = release_tree(release), rf"(?is)\b{field}\b.{{0,300}}deprecated".encode()
    files = filter(fields.PROTOCOL_FILES.fullmatch, tree.names)
    return any(re.search(notice, tree.read(path)) for path in files)


def ask_parsers(table: Table, say: Say) -> Iterator[str]:
    """Record the flags of each release whose parser was not yet asked, and yield it."""
    for release in real_parsers.not_yet_asked(table):
        say(f"vLLM {release}: asking its parser")
        try:
            with contextlib.closing(Context(Settings(), "cpu", say)) as context:
                real_parsers.record(table, release, context)
        except NoVerdict as stop:  # Its flags stay those of its source, and the answers say so.
            say(f"vLLM {release}: {stop}")
        else:
            yield release


def not_yet_run(table: Table) -> list[str]:
    """Return the last release of each series that is newer than every recorded run."""
    newest = max(table.runs, key=Version, default=None)
    series = selection.select("vllm", ["minors"])
    if newest is None:
        return [*ALWAYS_KEPT, *series[-LATEST_KEPT:]]
    return [release for release in series if Version(release) > Version(newest)]


def run(release: str, names: list[str], out: Path, is_fresh: bool, say: Say) -> Results:
    settings, models = Settings(fresh=is_fresh), [ARCH_PREFIX + name for name in names]
    cells = plan([], {"vllm": release, "models": models, "checks": ["load", "pooling"]}, settings)
    say(f"vLLM {release}: running {len(cells)} cells")
    output = Output(out)
    with output.awaiting(cells) as add, contextlib.closing(Session(settings, say)) as session:
        session.judge_all(cells, add)
    return output.save()


def add_results(table: Table, folder: Path) -> None:
    """Add the verdicts of a results folder, and drop the oldest runs. Other verdicts stay."""
    for release, new in verdicts.read(folder).items():
        table.runs.setdefault(release, new).verdicts.update(new.verdicts)
        table.runs[release].date = new.date
    others = sorted(table.runs.keys() - {*ALWAYS_KEPT}, key=Version)
    for release in others[:-LATEST_KEPT]:
        del table.runs[release]


def rerun_sample(
    table: Table, count: int, seed: int, out: Path, say: Say
) -> Iterator[tuple[str, str, str, str]]:
    """Yield the architecture, the release, the recorded status and a fresh one.

    Only cells with a verdict are drawn, since most of the others agree without an engine.
    """
    cells = [
        (release, name)
        for release, recorded_run in table.runs.items()
        for name, verdict in recorded_run.verdicts.items()
        if verdict.status != "untested"
    ]
    drawn = random.Random(seed).sample(cells, min(count, len(cells)))
    for release in table.runs:
        if names := [name for version, name in drawn if version == release]:
            results = run(release, names, out / release, True, say)
            found = verdicts.of_results(results, "").get(release)
            for name in names:
                fresh = found and found.verdicts.get(name)
                recorded = table.runs[release].verdicts[name]
                yield name, release, recorded.status, fresh.status if fresh else "error"
