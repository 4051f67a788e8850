"""The table as one static page. `page/` has its markup, style and script."""

from pathlib import Path
from typing import Any

from vllm_compat.core.files import write_atomically
from vllm_compat.report import html
from . import answers, search
from .records import ARCHITECTURE, KINDS, Table
from .search import Match

PAGE = Path(__file__).with_name("page")


def write(table: Table, folder: Path) -> None:
    data = {
        "date": table.date,
        "kinds": KINDS,
        "releases": table.releases,
        "runs": {
            v: {"date": r.date, "transformers": r.transformers} for v, r in table.runs.items()
        },
        "unregistered": answers.UNREGISTERED,
        "entries": [_entry(table, match) for match in search.every(table)],
    }
    write_atomically(folder / "index.html", html.page(PAGE, data))


def _entry(table: Table, match: Match) -> dict[str, Any]:
    present = set(answers.having(table, match))
    verdicts = table.verdicts_on(match.name) if match.kind == ARCHITECTURE else {}
    first = answers.presence(table, match)[0]
    return {
        "kind": match.kind,
        "name": match.name,
        "ranges": f"{first.label}: {first.text}",
        "has": "".join("1" if release in present else "0" for release in table.releases),
        "verdicts": {
            release: [
                verdict.status,
                [[line.label, line.text] for line in answers.details(verdict)],
            ]
            for release, verdict in verdicts.items()
        },
        "evidence": answers.evidence(table, match),
        "check": answers.check_command(table, match),
    }
