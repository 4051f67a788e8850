"""The report for a terminal: the answer first, a block for each error, a line for each warning."""

import io
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text
from uv import find_uv_bin

from vllm_compat.core.results import RESULTS_FILE, Results
from . import clients, content, upgrades
from .content import Entry, inert, printable

# Without a terminal nothing is wrapped or cut, and a table may be this wide before it lists ranges.
UNLIMITED, PLAIN_WIDTH = 100_000, 120
LABEL_WIDTH = 12
COLOURS = {"pass": "green", "FAIL": "bold red", "fail": "red", "error": "bold red"}
# These are pasted, so they are never cut, and never broken into lines.
COMMANDS = {"install", "script", "python", "serve", "flags", "repro", "command", "patch", "diff"}
COMMANDS |= {"send", "for both", "curl"}
PROSE = {"fix", "untried"}
ONLY_WHEN_VERBOSE = {"diff", "expected", "in", "vLLM"}
# Without -v these lists are cut to `MAX_NOTES` lines. Each has its lines' label, and their name.
SHORT_LISTS = {content.NOTES: ("note: ", "notes"), content.NOT_COVERED: ("not covered: ", "gaps")}
MAX_NOTES = 5


def show(results: Results, folder: Path, is_verbose: bool) -> None:
    console = Console(highlight=False)
    if not sys.stdout.isatty() or console.is_dumb_terminal:
        print(render(results, folder, is_verbose))
        return
    for part in _report(results, folder, is_verbose, console.width):
        if isinstance(part, Text) and part.no_wrap:
            part.truncate(console.width, overflow="ellipsis")
        console.print(part, soft_wrap=isinstance(part, Text) and part.overflow == "ignore")


def render(results: Results, folder: Path, is_verbose: bool = False) -> str:
    """Return the report as plain text."""
    return _plain(_report(results, folder, is_verbose, PLAIN_WIDTH))


def listing(heading: str, lines: list[str]) -> str:
    return inert("\n".join([f"{heading}:", *(f"  {printable(line)}" for line in lines)]))


def table(rows: list[list[str]]) -> str:
    return _plain(iter([_table(rows)]))


def entry_text(entry: Entry) -> str:
    return _plain(_block(entry, Path(), "uv", is_verbose=True))


def _plain(parts: Iterator[RenderableType]) -> str:
    lines: list[str] = []
    for part in parts:
        if isinstance(part, Text):
            lines.append(part.plain)
        else:
            Console(file=(text := io.StringIO()), width=UNLIMITED, color_system=None).print(part)
            lines += map(str.rstrip, text.getvalue().splitlines())
    return inert("\n".join(lines))


def _report(
    results: Results, folder: Path, is_verbose: bool, width: int
) -> Iterator[RenderableType]:
    uv = "uv" if shutil.which("uv") else shlex.quote(find_uv_bin())
    entries = content.entries(results)
    brief = [e for e in entries if not is_verbose and e.finding and e.finding.severity == "warning"]
    several = len(results.releases) > 1
    sections: list[Sequence[RenderableType]] = [
        [_whole(answer) for answer in clients.answers(results) if not results.upgrade],
        *([_table(rows)] for rows in _tables(results, is_verbose, width) if rows),
        *(list(_block(e, folder, uv, is_verbose)) for e in entries if e not in brief),
        [*(_warning(entry, several) for entry in brief), *_remarks(results, is_verbose)],
        [_whole(printable(answer)) for answer in upgrades.answers(results, folder)],
    ]
    for section in filter(None, sections):
        yield from section
        yield Text()
    more = "" if is_verbose else " Add -v for more."
    path = printable(str(folder / RESULTS_FILE))
    yield _whole(f"{content.tally(results) or 'No cells'}.{more} Results: {path}")


def _tables(results: Results, is_verbose: bool, width: int) -> list[list[list[str]]]:
    if is_verbose:
        return [content.grid(results, by_check=True), content.capabilities(results)]
    rows = content.grid(results, by_check=False)
    needed = sum(max(map(cell_len, column)) + 2 for column in zip(*rows, strict=True))
    return [content.grid(results, by_check=False, max_columns=2) if needed > width else rows]


def _table(rows: list[list[str]]) -> Table:
    header, *body = rows
    drawn = Table(box=None, pad_edge=False)
    for text in header:
        drawn.add_column(Text(printable(text)), overflow="fold")
    for name, *rest in body:
        drawn.add_row(Text(printable(name)), *map(_coloured, rest))
    return drawn


def _coloured(text: str) -> Text:
    first = re.split(r"\W", text)[0]
    is_qualified = first.startswith("un") or text.startswith("pass (")
    return Text(printable(text), "yellow" if is_qualified else COLOURS.get(first, ""))


def _block(entry: Entry, folder: Path, uv: str, is_verbose: bool) -> Iterator[RenderableType]:
    facts, is_brief = dict(entry.facts), not is_verbose and entry.finding is not None
    title = Text(printable(entry.title), COLOURS.get(entry.title.split(" ")[0], "bold"))
    if is_brief:
        title.append(
            printable(f" in {facts.get('in')}, vLLM {facts.get('vLLM')}"), "not bold default"
        )
    yield title
    yield _indented("  ", entry.message)
    for name, text in entry.facts:
        if name in content.SCRIPTS:
            text = f"{uv} run {shlex.quote(str(folder / text))}"
        elif name == "patch":
            text = f"patch -p0 < {shlex.quote(str(folder / text))}"
        if is_brief and (name in ONLY_WHEN_VERBOSE or _repeats(name, text, entry)):
            continue
        for number, line in enumerate(text.split("\n")):
            label = ("" if number else f"  {name}:").ljust(LABEL_WIDTH)
            if name in COMMANDS:
                yield _whole(line, label)
            elif is_brief and name not in PROSE:
                yield _one_line(Text(label, "dim"), line)
                break
            else:
                yield _indented(label, line)


def _repeats(name: str, text: str, entry: Entry) -> bool:
    """Whether the message, or the sentence that gives the fix, has said it already."""
    return (name == "error" and text in entry.message) or (
        name == "python"
        and bool({"serve", "flags"} & dict(entry.facts).keys())
        and ")." not in text
    )


def _warning(entry: Entry, names_releases: bool) -> Text:
    facts = dict(entry.facts)
    where = [facts.get("at") or facts.get("in", "")]
    if names_releases:
        where.append(f"vLLM {facts.get('vLLM')}")
    return _one_line(Text("warning: ", "yellow"), f"{entry.message} ({', '.join(where)})")


def _remarks(results: Results, is_verbose: bool) -> Iterator[RenderableType]:
    for heading, lines in content.remarks(results).items():
        if heading in SHORT_LISTS and not is_verbose:
            label, noun = SHORT_LISTS[heading]
            yield from (_one_line(Text(label, "dim"), line) for line in lines[:MAX_NOTES])
            if lines[MAX_NOTES:]:
                yield Text(f"and {len(lines) - MAX_NOTES} more {noun}", "dim")
        elif is_verbose or heading not in (content.COVERED, content.PINS):
            yield Text(f"{heading}:", "bold")
            yield from (_indented("  ", line) for line in lines)


def _whole(text: str, label: str = "") -> Text:
    return Text.assemble((label, "dim"), printable(text), overflow="ignore")


def _one_line(label: Text, text: str) -> Text:
    return Text.assemble(label, printable(text), no_wrap=True, overflow="ellipsis")


def _indented(label: str, text: str) -> Table:
    drawn = Table.grid()
    drawn.add_column(width=len(label))
    drawn.add_column(overflow="fold")
    drawn.add_row(Text(label, "dim"), Text(printable(text)))
    return drawn
