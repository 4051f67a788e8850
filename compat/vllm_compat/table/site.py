"""The table as one static page. `page/` has its markup, style and script."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from vllm_compat.core.files import write_atomically
from vllm_compat.inputs.flag_defaults import meaning_of
from vllm_compat.report import html
from . import answers, comparison, families, search
from .records import ARCHITECTURE, FLAG, KINDS, Table
from .search import Match

PAGE = Path(__file__).with_name("page")
NOT_FOUND = (
    "Nothing has this name. For a model, paste or open its config.json. An architecture that no "
    "release registers may still run through vLLM's transformers backend."
)


def write(table: Table, folder: Path) -> None:
    """Write index.html. It links to the manual, if that is in the folder already."""
    entries = [_entry(table, match) for match in search.every(table)]
    paragraphs: dict[str, int] = {}
    for entry in entries:
        entry["evidence"] = paragraphs.setdefault(entry["evidence"], len(paragraphs))
    data = {
        "date": table.date,
        "hasManual": (folder / "manual/index.html").exists(),
        "kinds": KINDS,
        "releases": table.releases,
        "parsed": table.parsed,
        "runs": {
            v: {"date": r.date, "transformers": r.transformers} for v, r in table.runs.items()
        },
        "entries": entries,
        "evidence": list(paragraphs),
        "examples": families.examples(table),
        "parsers": answers.parser_flags(table),
        "leastReleases": answers.least_releases(table),
        "rules": {
            "word": search.WORD,
            "model": search.MODEL,
            "rewrites": families.REWRITES,
            "size": families.SIZE,
            "part": families.PART,
            "idle": families.IDLE,
            "telling": families.TELLING,
            "shortestEnding": families.SHORTEST_ENDING,
        },
        "unregistered": answers.UNREGISTERED,
        "notFound": NOT_FOUND,
        "ofModel": answers.OF_MODEL,
        "comparison": {
            "pair": comparison.PAIR,
            "titles": comparison.TITLES,
            "order": comparison.ORDER,
            "nothing": comparison.NOTHING,
            "noDefaults": comparison.no_defaults(table),
            "noVerdicts": comparison.no_verdicts(table),
            "yourOwn": comparison.YOUR_OWN,
        },
    }
    write_atomically(folder / "index.html", html.page(PAGE, data, ["finding.js", "comparing.js"]))


def _entry(table: Table, match: Match) -> dict[str, Any]:
    def presence(having: list[str], unknown: Collection[str] = ()) -> str:
        return "".join("1" if v in having else "?" if v in unknown else "0" for v in table.releases)

    def pairs(lines: list[answers.Line]) -> list[tuple[str, str]]:
        return [(line.label, line.text) for line in lines]

    verdicts = table.verdicts_on(match.name) if match.kind == ARCHITECTURE else {}
    defaults = table.defaults.get(match.name, {}) if match.kind == FLAG else {}
    later = table.releases if match.name in table.successors else verdicts
    ran = pairs(answers.verdicts(table, match))
    return {
        "kind": match.kind,
        "name": match.name,
        "isNegation": match.name.startswith("--no-") and f"--{match.name[5:]}" in table.names[FLAG],
        "has": presence(answers.having(table, match), answers.not_recorded(table, match)),
        "lines": pairs(answers.presence(table, match)),
        "ran": [pair for pair in ran if pair[0] in answers.LABELS.values()],
        "verdicts": {v: [one.status, pairs(answers.details(one))] for v, one in verdicts.items()},
        "successors": {v: new for v in later if (new := answers.successor(table, match, v))},
        "defaults": [
            {
                "shown": answers.shown_default(value),
                "meaning": meaning_of(json.loads(value)),
                "has": presence(having),
            }
            for value, having in defaults.items()
        ],
        "evidence": answers.evidence(table, match),
        "check": answers.check_command(table, match),
    }
