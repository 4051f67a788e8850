"""What the table says of one name, in the words that the command and the site share."""

import re
import shlex
from dataclasses import dataclass

from packaging.version import Version

from vllm_compat.core.ranges import as_ranges
from . import families
from .records import (
    ARCHITECTURE,
    FLAG,
    NOT_NEEDED,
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
# The site fills these in too.
OF_MODEL = {
    "listed": "vLLM names {example} as an example of this architecture. Its config was not read.",
    "guess": "A guess by family: {model} is named like {example}. Its config.json would settle it.",
    "parsers": "{flags}, as vLLM advises for {example}. That was not run; --tool-parser auto tries them all.",
    "none": "vLLM advises none. To find those that fit, run it with --tool-parser auto.",
    "least": "vLLM's recipe for it asks for {release} or later.",
}


@dataclass(frozen=True)
class Line:
    label: str
    text: str
    is_pasted: bool = False


def having(table: Table, match: Match) -> list[str]:
    return table.names[match.kind].get(match.name, [])


def not_recorded(table: Table, match: Match) -> list[str]:
    """Return the releases that may have a `--no-` form, which only a real parser shows."""
    switch = table.names[FLAG].get(match.name.replace("--no-", "--", 1), [])
    known = {*table.parsed, *having(table, match)}
    return [v for v in switch if v not in known] if match.kind == FLAG else []


def presence(table: Table, match: Match) -> list[Line]:
    """Return the lines on which releases have the name."""
    present, releases = having(table, match), table.releases
    is_architecture = match.kind == ARCHITECTURE
    has, lacks = ("registered", "unregistered") if is_architecture else ("in", "not in")
    lines = [Line(has, as_ranges(present, releases) or "none")]
    unsure = not_recorded(table, match)
    if present and (absent := {*releases} - {*present, *unsure}):
        lines.append(Line(lacks, as_ranges(absent, releases)))
    lines += [Line("not recorded", as_ranges(unsure, releases))] * bool(unsure)
    if is_architecture and releases[-1] not in present:
        lines.append(Line("", UNREGISTERED))
    if not is_architecture and (new := successor(table, match, releases[-1])):
        lines.append(Line("instead", new))
    defaults = table.defaults.get(match.name, {}) if match.kind == FLAG else {}
    for value, some in sorted(defaults.items(), key=lambda pair: Version(pair[1][-1])):
        lines.append(Line("default", f"{shown_default(value)} in {as_ranges(some, releases)}"))
    return lines


def shown_default(value: str) -> str:
    return "unset" if value == "null" else value


def successor(table: Table, match: Match, release: str) -> str | None:
    """Return what stands for the name in a release after its last one, if that is known."""
    present, name, seen = having(table, match), match.name, set()
    if not present or Version(release) <= Version(present[-1]):
        return None
    if match.kind == ARCHITECTURE:
        verdict = table.verdicts_on(name).get(release)
        is_right = verdict is not None and verdict.status == "pass"
        return "no longer registered, but it still ran right" if is_right else None
    while name in table.successors and name not in seen:  # A successor may have gone in its turn.
        seen.add(name)
        if (new := table.successors[name]) == NOT_NEEDED:
            return "nothing; leave it out"
        name = new.split()[0].partition(".")[0]
        if any(release in names.get(name, ()) for names in table.names.values()):
            return new
    return None


def about_model(table: Table, match: Match) -> list[Line]:
    """Return the lines on how a model was matched, its first release, and its parsers."""
    if match.model is None:
        return []
    lines = []
    if match.example:
        sentence = OF_MODEL["guess" if match.is_guess else "listed"]
        lines.append(Line("match", sentence.format(model=match.model, example=match.example)))
    lines += [Line("", match.why_unread)] * bool(match.why_unread)
    lines += [Line("first release", release) for release in having(table, match)[:1]]
    if least := least_releases(table).get(families.bare_name(match.model)):
        lines.append(Line("its recipe", OF_MODEL["least"].format(release=least)))
    recipes = parser_flags(table)
    text = OF_MODEL["none"]
    for example in families.closest_recipe(match.model, recipes):
        text = OF_MODEL["parsers"].format(flags=recipes[example], example=example)
    return [*lines, Line("parsers", text)]


def least_releases(table: Table) -> dict[str, str]:
    """Return the release that each recipe asks for, by the model's lower-case name."""
    asking = {model: one.least_release for model, one in table.models.items() if one.least_release}
    return {families.bare_name(model): release for model, release in asking.items()}


def parser_flags(table: Table) -> dict[str, str]:
    """Return the flags that choose the parsers, for each model whose recipe has any."""
    found = {}
    for model, listing in table.models.items():
        flags = [f"--tool-call-parser {listing.tool_parser}"] * bool(listing.tool_parser)
        flags += [f"--reasoning-parser {listing.reasoning_parser}"] * bool(listing.reasoning_parser)
        found[model] = " ".join(flags)
    return {model: flags for model, flags in found.items() if flags}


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
    lead = "vLLM refuses it" if verdict.status == "unsupported" else verdict.code
    is_led = verdict.code or (lead and re.match(r"\w+Error:", verdict.reason))
    lines = [Line("", f"{lead}: {verdict.reason}" if is_led else verdict.reason)]
    lines += [Line("warning", text) for text in verdict.warnings]
    lines += [Line("fix" if verdict.is_verified else "untried", verdict.fix)] * bool(verdict.fix)
    return lines + [Line("flags", verdict.flags, is_pasted=True)] * bool(verdict.flags)


def evidence(table: Table, match: Match) -> str:
    """Return the paragraph on when and how the answer was recorded."""
    text = f"Recorded, and not checked now. The releases' sources were read on {table.date}."
    if match.kind == FLAG and table.parsed:
        parsed = as_ranges(table.parsed, table.releases)
        return f"{text} For {parsed}, the flags are those of the installed release's own parser."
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
    if match.example and "/" not in str(match.model):
        return with_model, 'vllm-compat run --model "$MODEL" --vllm latest'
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
