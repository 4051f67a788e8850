"""Write what follows from the code into the docs and the matrix schema. A test holds them to it."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import tomli

from vllm_compat.checks import blame
from vllm_compat.checks.model.blame import card, client, engine
from vllm_compat.checks.registry import CHECKS, CODES
from vllm_compat.report import html


def rule_rows(rules: Iterable[Callable[..., object]]) -> list[str]:
    return [f"| `{blame.name_of(rule)}` | {rule.__doc__} |\n" for rule in rules]


def with_rows(text: str, heading: str, rows: list[str]) -> str:
    """Replace the body of the table whose first line starts with `heading`."""
    table = re.search(rf"(?m)^{re.escape(heading)}.*\n\|-.*\n((?:\|.*\n)*)", text)
    assert table, heading
    return text[: table.start(1)] + "".join(rows) + text[table.end(1) :]


def generated(root: Path) -> dict[Path, str]:
    results, verdicts = root / "docs/results.md", root / "docs/blame.md"
    schema = root / "compat/vllm_compat/schemas/matrix.json"
    codes = [f"| `{code.name}` | {code.meaning} |\n" for code in CODES.values()]
    rules = with_rows(verdicts.read_text(), "| no verdict", rule_rows(engine.NO_VERDICT))
    rules = with_rows(rules, "| layer rule", rule_rows(engine.LAYERS))
    for_cards = dict.fromkeys((*card.REHEARSAL, *card.QUANTIZED_LOAD))
    for_cards = [rule for rule in for_cards if rule not in engine.NO_VERDICT]
    rules = with_rows(rules, "| rehearsal rule", rule_rows(for_cards))
    for_clients = [rule for rule in client.NO_VERDICT if rule not in blame.RULES]
    text = schema.read_text()
    # Examples and not an enum, since any letter case is taken.
    for what, names in (("Checks to run.", CHECKS), ("A finding code.", CODES)):
        start = f'"description": "{what}", "examples": '
        text = re.sub(rf"{re.escape(start)}\[.*?\]", start + json.dumps(list(names)), text)
    glossary, tables = root / "docs/glossary.md", tomli.loads(html.TERMS.read_text()).values()
    terms = sorted(f"| {term} | {text} |\n" for table in tables for term, text in table.items())
    return {
        glossary: with_rows(glossary.read_text(), "| term |", terms),
        results: with_rows(results.read_text(), "| `code` |", codes),
        verdicts: with_rows(rules, "| client rule", rule_rows(for_clients)),
        schema: text,
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1]
    for path, content in generated(folder).items():
        path.write_text(content)
