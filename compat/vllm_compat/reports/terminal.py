"""The matrix and its findings as plain text."""

from __future__ import annotations

from pathlib import Path

from ..results import Results
from . import outline
from .outline import Entry, inert, printable


def render(results: Results, folder: Path) -> str:
    blocks = [
        table(rows) for rows in (outline.grid(results), outline.capabilities(results)) if rows
    ]
    blocks += [entry_text(entry, folder) for entry in outline.entries(results)]
    blocks += [listing(*remark) for remark in outline.remarks(results).items()]
    blocks.append(
        f"{outline.tally(results) or 'No cells'}. Results: {printable(str(folder / 'results.json'))}"
    )
    return inert("\n\n".join([*map(printable, outline.answers(results)), *blocks]))


def listing(heading: str, lines: list[str]) -> str:
    return inert("\n".join([f"{heading}:", *(f"  {printable(line)}" for line in lines)]))


def table(rows: list[list[str]]) -> str:
    rows = [[printable(text) for text in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def entry_text(entry: Entry, folder: Path) -> str:
    lines = [printable(entry.title), f"  {printable(entry.message)}"]
    for name, text in entry.facts:
        text = outline.run_command(folder / text) if name in outline.SCRIPTS else text
        lines.append(f"  {name + ':':<10}" + f"\n{'':12}".join(map(printable, text.split("\n"))))
    return "\n".join(lines)
