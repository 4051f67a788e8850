"""What a GitHub Actions job shows: one annotation a cause, and a step summary."""

import os
from collections.abc import Callable

from vllm_compat.core.results import Results
from . import markdown
from .content import gate_lines, inert, printable, source_findings

COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}
# GitHub drops a step's whole summary once it passes 1 MiB.
MAX_SUMMARY_BYTES = 2**20 - 1
CUT = "\nThe rest is in `results.html`.\n"


def publish(results: Results, show: Callable[[str], None] = print) -> None:
    """Write the annotations and the step summary, if this runs in GitHub Actions."""
    if os.environ.get("GITHUB_ACTIONS") == "true" and (commands := commands_for(results)):
        show(commands)
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(path, "ab") as file:
            file.write(summary(results, MAX_SUMMARY_BYTES - file.tell()))


def summary(results: Results, room: int) -> bytes:
    """Render Markdown that fits the limit, by dropping first the grid and then whole lines."""
    text = markdown.render(results, links=False).encode()
    if len(text) <= room:
        return text
    text = markdown.render(results, links=False, tables=False).encode()
    if room < len(CUT):
        return b""
    return text[: text.rfind(b"\n", 0, room - len(CUT)) + 1] + CUT.encode()


def commands_for(results: Results) -> str:
    located = {finding.id: path for finding, path, _ in source_findings(results)}
    # A cause that the matrix expects wherever it shows is no news.
    unexpected = {name for cell in results.cells if not cell.as_expected for name in cell.findings}
    rows = {name: cell.row for cell in reversed(results.cells) for name in cell.findings}
    lines, ranges = [], results.ranges
    for finding in results.findings.values():
        path = located.get(finding.id)
        if finding.severity == "note" and path is None:
            continue
        place = f"file={_property(path)},line={finding.line or 1}," if path else ""
        text = (
            finding.message
            if path
            else f"{rows.get(finding.id)}: {finding.message} {finding.error or ''}"
        )
        text = f"{text.strip()} (vLLM {ranges.write(finding.vllm)})"
        command = COMMANDS[finding.severity if finding.id in unexpected else "note"]
        lines.append(f"::{command} {place}title={_property(finding.code)}::{_data(text)}")
    lines += [f"::error title=incomplete::{_data(gap)}" for gap in results.gaps]
    lines += [f"::error title=no verdict::{_data(line)}" for line in gate_lines(results)]
    return "\n".join(lines)


def _data(text: str) -> str:
    return inert(printable(text)).replace("%", "%25")


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")
