"""What the table says of one name, in the words that the command and the site share."""

import shlex
from dataclasses import dataclass

from packaging.version import Version

from vllm_compat.core.ranges import as_ranges
from .records import (
    ARCHITECTURE,
    FLAG,
    REPLY_FIELD,
    REQUEST_FIELD,
    TOOL_PARSER,
    UNCOMPARED,
    VARIABLE,
    Table,
    Verdict,
    by_verdict,
)
from .search import Match

LABELS = {
    "pass": "ran right",
    UNCOMPARED: "ran unchecked",
    "fail": "failed",
    "unsupported": "refused",
    "untested": "no verdict",
}
PLACES = {"cpu": "the CPU", "gpu": "a GPU"}
UNREGISTERED = (
    "Where it is not registered, a release may still convert it, or run it through transformers."
)


@dataclass(frozen=True)
class Line:
    label: str
    text: str
    is_pasted: bool = False


def having(table: Table, match: Match) -> list[str]:
    return table.names[match.kind].get(match.name, [])


def presence(table: Table, match: Match) -> list[Line]:
    """Return the lines on which releases have the name."""
    present, releases = having(table, match), table.releases
    is_architecture = match.kind == ARCHITECTURE
    has, lacks = ("registered", "unregistered") if is_architecture else ("in", "not in")
    lines = [Line(has, as_ranges(present, releases) or "none")]
    if present and (absent := [release for release in releases if release not in present]):
        lines.append(Line(lacks, as_ranges(absent, releases)))
    if is_architecture and releases[-1] not in present:
        lines.append(Line("", UNREGISTERED))
    if match.is_negated:
        lines.append(Line("", "Whether a release takes its --no- form too is not recorded."))
    return lines


def verdicts(table: Table, match: Match) -> list[Line]:
    """Return the lines on how an architecture ran. No range spans a release that was not run."""
    if match.kind != ARCHITECTURE:
        return []
    found, order = table.verdicts_on(match.name), list(LABELS)
    groups = sorted(by_verdict(found).items(), key=lambda group: order.index(group[0].status))
    lines = []
    for verdict, releases in groups:
        lines.append(Line(LABELS[verdict.status], as_ranges(releases, table.releases)))
        lines += details(verdict)
    if rest := {*having(table, match)} - {*found}:
        lines.append(Line("not run", as_ranges(rest, table.releases)))
    return lines


def details(verdict: Verdict) -> list[Line]:
    lines = [Line("", f"{verdict.code}: {verdict.reason}" if verdict.code else verdict.reason)]
    lines += [Line("warning", text) for text in verdict.warnings]
    lines += [Line("fix" if verdict.is_verified else "untried", verdict.fix)] * bool(verdict.fix)
    return lines + [Line("flags", verdict.flags, is_pasted=True)] * bool(verdict.flags)


def evidence(table: Table, match: Match) -> str:
    """Return the paragraph on when and how the answer was recorded."""
    text = f"Recorded, and not checked now. The releases' sources were read on {table.date}."
    runs = [table.runs[v] for v in table.verdicts_on(match.name) if match.kind == ARCHITECTURE]
    if not runs:
        return text
    days = sorted({run.date for run in runs})
    when = f"from {days[0]} to {days[-1]}" if days[1:] else f"on {days[0]}"
    where = " and ".join(sorted({PLACES[run.evidence] for run in runs}))
    return (
        f"{text} A miniature of the default config ran on {where} {when}, beside transformers. "
        "That says nothing of a checkpoint's own config, weights or template."
    )


def check_command(table: Table, match: Match) -> tuple[str, str]:
    """Return a sentence, and the command that checks the user's case."""
    with_model = "To check it with your model, whose folder or hub id is in MODEL:"
    if match.kind == ARCHITECTURE and match.model:
        words = ["--model", match.model, *(["--adapter", match.adapter] if match.adapter else [])]
        return "To check this model:", f"vllm-compat run {shlex.join(words)} --vllm latest"
    if match.kind == ARCHITECTURE:
        # `arch:` takes no draft model, and perhaps none that the newest release has dropped.
        last = max(table.verdicts_on(match.name), key=Version, default=None)
        if last is None:
            return with_model, 'vllm-compat run --model "$MODEL" --vllm latest'
        release = "latest" if last == max(table.runs, key=Version) else last
        command = f"vllm-compat run --model {shlex.quote(f'arch:{match.name}')} --vllm {release}"
        return "To check it now, or with your own checkpoint as --model:", command
    if match.kind in (FLAG, VARIABLE):
        lead = "To check your own command, run this, paste the command, and press Ctrl-D:"
        return lead, "vllm-compat deployment - --vllm latest"
    if match.kind in (REQUEST_FIELD, REPLY_FIELD):
        lead = (
            "To check your own request, run this, paste it or its curl command, and press Ctrl-D:"
        )
        last = having(table, match)[-1]
        earlier = f" --vllm {last}" if last != table.releases[-1] else ""
        return lead, f"vllm-compat requests -{earlier} --vllm latest"
    flag = "--tool-parser" if match.kind == TOOL_PARSER else "--reasoning-parser"
    command = f'vllm-compat run --model "$MODEL" {flag} {shlex.quote(match.name)} --vllm latest'
    return with_model, command
