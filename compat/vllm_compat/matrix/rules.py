"""Apply a matrix's `[[exclude]]` and `[[expect]]` tables to its cells."""

import dataclasses
from collections.abc import Iterator

from vllm_compat.core.errors import choose
from . import patterns
from .cells import Cell, Expectation
from .groups import model_entries
from .selectors import SELECTOR_KEYS, Selector
from .tables import Table

EXCLUDE_KEYS = (*SELECTOR_KEYS, "reason")
EXPECT_KEYS = (*SELECTOR_KEYS, "code", "reason")
# In place of a finding's code, it expects the release to refuse the cell.
UNSUPPORTED = "unsupported"


def named_values(tables: list[Table]) -> dict[str, set[str]]:
    """Return, by selector key, the values that these tables name and that a rule may pick."""
    entries = [entry for table in tables for entry in model_entries(table)]
    models = {text for entry in entries for key in ("id", "name") for text in entry.texts(key)}
    rules = [
        rule
        for table in tables
        for kind, keys in (("exclude", EXCLUDE_KEYS), ("expect", EXPECT_KEYS))
        for rule in table.tables(kind, keys)
    ]
    picked = [text for rule in rules for text in rule.texts("model")]
    return {
        "model": models | {t for t in picked if any(patterns.covers(m, t) for m in models)},
        **{
            key: {text for table in tables for text in table.texts(f"{key}s")}
            for key in (
                "adapter",
                "gpu",
                "template",
                "tool_parser",
                "reasoning_parser",
                "client",
                "deployment",
            )
        },
    }


def apply_rules(
    cells: Iterator[Cell],
    tables: list[Table],
    named: dict[str, set[str]],
    codes: dict[str, list[str]],
) -> Iterator[Cell]:
    """Drop excluded cells, and mark expected failures. `codes` has each check's finding codes."""
    named = {**named, "check": set(codes)}
    known = list(
        dict.fromkeys(code for names in (*codes.values(), [UNSUPPORTED]) for code in names)
    )
    exclusions = [
        Selector(rule, named) for table in tables for rule in table.tables("exclude", EXCLUDE_KEYS)
    ]
    expectations = [
        (Selector(rule, named), _expectation(rule, known))
        for table in tables
        for rule in table.tables("expect", EXPECT_KEYS)
    ]
    for cell in cells:
        if not any(exclusion.matches(cell) for exclusion in exclusions):
            expected = [
                expectation
                for selector, expectation in expectations
                if expectation.code in (*codes[cell.check], UNSUPPORTED) and selector.matches(cell)
            ]
            yield dataclasses.replace(cell, expected=tuple(expected)) if expected else cell


def _expectation(rule: Table, codes: list[str]) -> Expectation:
    code, reason = rule.text("code"), rule.text("reason")
    if code is None or reason is None:
        raise rule.refuse("expect", "Each [[expect]] needs a 'code' and a 'reason'")
    return Expectation(choose("finding code", code, codes), reason)
