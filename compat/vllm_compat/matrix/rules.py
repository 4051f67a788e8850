"""Apply a matrix's `[[exclude]]` and `[[expect]]` tables to its cells."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from vllm_compat.core.errors import choose
from vllm_compat.core.settings import VIAS
from vllm_compat.runtime.index import selection
from vllm_compat.runtime.index.builds.build import KNOWN, readable
from . import patterns
from .cells import Cell, Expectation
from .groups import model_entries
from .tables import Table

# A matrix lists what these keys may pick under their plurals.
LISTED_KEYS = (
    "adapter",
    "gpu",
    "template",
    "tool_parser",
    "reasoning_parser",
    "client",
    "deployment",
    "request",
)
VERSION_KEYS = ("vllm", "transformers")
SELECTOR_KEYS = ("model", *LISTED_KEYS, *VERSION_KEYS, "via", "check")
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
        "via": set(VIAS),
        **{key: {t for table in tables for t in table.texts(f"{key}s")} for key in LISTED_KEYS},
    }


def apply_rules(
    cells: Iterator[Cell],
    tables: list[Table],
    named: dict[str, set[str]],
    codes: dict[str, list[str]],
) -> Iterator[Cell]:
    """Drop excluded cells, and mark expected failures. `codes` has each check's finding codes."""
    named = {**named, "check": set(codes)}
    known = dict.fromkeys(code for names in (*codes.values(), [UNSUPPORTED]) for code in names)
    exclusions = [
        _selector(rule, named) for table in tables for rule in table.tables("exclude", EXCLUDE_KEYS)
    ]
    expectations = [
        (_selector(rule, named), _expectation(rule, known))
        for table in tables
        for rule in table.tables("expect", EXPECT_KEYS)
    ]
    for cell in cells:
        if not any(_matches(cell, exclusion) for exclusion in exclusions):
            expected = [
                expectation
                for selector, expectation in expectations
                if expectation.code in (*codes[cell.check], UNSUPPORTED)
                and _matches(cell, selector)
            ]
            yield dataclasses.replace(cell, expected=tuple(expected)) if expected else cell


def _expectation(rule: Table, codes: Iterable[str]) -> Expectation:
    code, reason = rule.text("code"), rule.text("reason")
    if code is None or reason is None:
        raise rule.refuse("expect", "Each [[expect]] needs a 'code' and a 'reason'")
    return Expectation(choose("finding code", code, codes), reason)


def _selector(rule: Table, named: dict[str, set[str]]) -> dict[str, set[str]]:
    """Return the values that the rule picks on each axis. One that is not `named` is refused."""
    wanted = {}
    for key in SELECTOR_KEYS:
        if key in VERSION_KEYS and key in rule.values:
            wanted[key] = set(selection.select(key, rule.versions(key)))
        elif key in rule.values:
            wanted[key] = {choose(key, text, sorted(named[key])) for text in rule.texts(key)}
    return wanted


def _matches(cell: Cell, selector: dict[str, set[str]]) -> bool:
    """Return whether the cell has one of the selector's values on each of its axes."""
    vllm = cell.environment.vllm
    values: dict[str, Sequence[str | None]] = {
        "model": [cell.model.name, cell.model.source] if cell.model else [],
        "adapter": [cell.model.own_adapter.source] if cell.model and cell.model.own_adapter else [],
        "gpu": [cell.for_gpu.source] if cell.for_gpu else [],
        "vllm": [readable(vllm), KNOWN[vllm].base if vllm in KNOWN else None],
        "transformers": [cell.environment.transformers],
        "template": [cell.template.source] if cell.template else [],
        "tool_parser": [cell.tool_parser],
        "reasoning_parser": [cell.reasoning_parser],
        "via": [cell.via],
        "client": [cell.client.source] if cell.client else [],
        "deployment": [cell.deployment.given] if cell.deployment else [],
        "request": [cell.requests.source] if cell.requests else [],
        "check": [cell.check],
    }
    return all(
        any(
            value in wanted or any(patterns.covers(pattern, value) for pattern in wanted)
            for value in filter(None, values[key])
        )
        for key, wanted in selector.items()
    )
