"""Enumerate the cells of a matrix."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from packaging.version import Version

from ..clients.installing import find_live
from ..environments.environment import Request, inspect_interpreter
from ..errors import UsageError, choose
from ..index import selection
from ..results import CODES
from ..settings import Settings
from ..subjects.clients import Client
from ..subjects.exporters import PEFT, Exporter
from ..subjects.models import Model
from ..subjects.templates import Template
from . import patterns
from .cells import Cell, Expectation
from .groups import AXES, DEFAULTS, Group, model_entries
from .selectors import SELECTOR_KEYS, Selector
from .tables import Origin, Table, read_matrix

GROUP_KEYS = (*AXES, *DEFAULTS, "exclude", "expect")
EXCLUDE_KEYS = (*SELECTOR_KEYS, "reason")
EXPECT_KEYS = (*SELECTOR_KEYS, "code", "reason")
MAX_CELLS = 100_000
READABLE_RELEASES = ">=0.4.2"


def plan(matrices: list[str], flags: dict[str, Any], settings: Settings) -> list[Cell]:
    """The cells of these files, or of the flags alone. A flag replaces the files' own axis."""
    given = Table({key: value for key, value in flags.items() if value}, Origin())
    cells: dict[str, Cell] = {}
    for matrix in [read_matrix(name) for name in matrices] or [Table({}, Origin())]:
        groups = matrix.allow_only((*GROUP_KEYS, "group")).tables("group", GROUP_KEYS)
        named = _named_values([matrix, *groups, given])
        for own in [[matrix, group] for group in groups] or [[matrix]]:
            for cell in _apply_rules(_product(Group((*own, given), settings)), own, named):
                _keep(cells, cell)
    if not cells:
        raise UsageError("There is nothing to test: no chosen check applies to what was named.")
    return list(cells.values())


def _keep(cells: dict[str, Cell], cell: Cell) -> None:
    known = cells.get(cell.id)
    if known is not None:
        if known.fingerprint != cell.fingerprint:
            raise UsageError(
                f"Two different cells are called {cell.id!r}; give each model a 'name'."
            )
        cell = dataclasses.replace(
            cell, expected=tuple(dict.fromkeys(known.expected + cell.expected))
        )
    cells[cell.id] = cell
    if len(cells) > MAX_CELLS:
        raise UsageError(f"The matrix has over {MAX_CELLS:,} cells; split it into several.")


def _product(group: Group) -> Iterator[Cell]:
    checks = group.checks()
    if not checks:
        return
    vias, required, conversations = group.vias(), group.required(), group.conversations()
    models, templates, clients, base = (
        group.models(),
        group.templates(),
        group.clients(),
        group.base(),
    )
    if (exporters := group.exporters()) and not models:
        raise UsageError("An export needs a model to start from; name one.")
    models = [variant for model in models for variant in _variants(model, exporters)]
    is_declared = [spec.lower() for spec in group.texts("vllm")] == ["declared"]
    if is_declared and (models or templates or not clients):
        raise UsageError("vllm 'declared' is a client's own range, so it goes with clients alone.")
    if is_declared and group.settings.python:
        raise UsageError("--python has one release, so it cannot be used with vllm 'declared'.")
    environments = [] if is_declared else _environments(group, group.texts("vllm") or ["latest"])
    messages = "+".join(group.texts("messages")) or None
    # The template of an `arch:` model is a generated one, so a pattern brings no template cells.
    chats = _chats([model for model in models if not patterns.is_pattern(model.source)], templates)
    lives = {client: live for client in clients if models and (live := find_live(client))}
    for environment in environments:
        for model in patterns.expand(models, environment):
            if "load" in checks:
                yield Cell("load", environment, model)
            if "pooling" in checks and model.kind != "generate":
                yield Cell("pooling", environment, model)
            check = "load" if model.kind == "generate" else "pooling"
            for client, live in (
                lives.items() if check in checks and model.variant != "adapter" else ()
            ):
                yield Cell(check, live.beside(environment), model, client=client, live=live)
        for (chat_model, template), via in itertools.product(
            chats if "template" in checks else (), vias
        ):
            subjects = (chat_model, template, via, None, base, messages, conversations, required)
            yield Cell("template", environment, *subjects)
    for client in clients if "signature" in checks else ():
        if client in lives and lives[client].is_route:
            continue
        if is_declared:
            environments = _environments(group, [_declared_range(client)])
        elif not (models or templates or group.texts("vllm")):
            environments = _environments(group, [READABLE_RELEASES])
        for request in dict.fromkeys(Request(e.vllm, python=e.python) for e in environments):
            yield Cell("signature", request, client=client)


def _variants(model: Model, exporters: list[Exporter]) -> list[Model]:
    """The base, each merge of an adapter into it, and the base with that adapter."""
    if not exporters:
        return [model]
    names = {exporter: f"{model.name} merged by {exporter.source}" for exporter in exporters}
    merges = [
        dataclasses.replace(model, name=name, exporter=exporter, variant="merged")
        for exporter, name in names.items()
    ]
    adapted = dataclasses.replace(
        model, name=f"{model.name} with lora_request", exporter=PEFT, variant="adapter"
    )
    return [model, *merges, adapted]


def _chats(
    models: list[Model], templates: list[Template]
) -> list[tuple[Model | None, Template | None]]:
    models = [
        model for model in models if model.variant != "adapter"
    ]  # Its template is the base's.
    if not templates:
        return [(model, None) for model in models if model.kind == "generate"]
    if not models:
        return [(None, template) for template in templates]
    return list(itertools.product(models, templates))


def _declared_range(client: Client) -> str:
    """The last ten releases, for a client that declares none."""
    if client.declared is None:
        return f">={selection.select('vllm', ['all'])[-10:][0]}"
    return f"{client.declared},{READABLE_RELEASES}"


def _environments(group: Group, specs: list[str]) -> list[Request]:
    settings = group.settings
    if settings.python is None:
        pins: list[str | None] = [*group.transformers()] or [None]
        releases = selection.select("vllm", specs)
        return [Request(vllm, pin, settings.resolve) for vllm in releases for pin in pins]
    if settings.resolve != "release":
        raise UsageError("--python installs nothing, so it cannot be used with --resolve.")
    existing = inspect_interpreter(settings.python)
    for project in ("vllm", "transformers"):
        specs, installed = group.layers[-1].texts(project), existing.packages.get(project, "0")
        if specs and not _names(specs, project, Version(installed).public):
            raise UsageError(
                f"{settings.python!r} has {project} {installed}, not {', '.join(specs)}."
            )
    return [Request(existing.packages["vllm"], python=existing.python)]


def _names(specs: list[str], project: str, version: str) -> bool:
    return version in specs or version in selection.select(project, specs)


def _named_values(tables: list[Table]) -> dict[str, set[str]]:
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
        "template": {text for table in tables for text in table.texts("templates")},
        "client": {text for table in tables for text in table.texts("clients")},
    }


def _apply_rules(
    cells: Iterator[Cell], tables: list[Table], named: dict[str, set[str]]
) -> Iterator[Cell]:
    exclusions = [
        Selector(rule, named) for table in tables for rule in table.tables("exclude", EXCLUDE_KEYS)
    ]
    expectations = [
        (Selector(rule, named), _expectation(rule))
        for table in tables
        for rule in table.tables("expect", EXPECT_KEYS)
    ]
    for cell in cells:
        if not any(exclusion.matches(cell) for exclusion in exclusions):
            expected = [
                expectation
                for selector, expectation in expectations
                if _can_arise(expectation.code, cell) and selector.matches(cell)
            ]
            yield dataclasses.replace(cell, expected=tuple(expected)) if expected else cell


def _expectation(rule: Table) -> Expectation:
    code, reason = rule.text("code"), rule.text("reason")
    if code is None or reason is None:
        raise rule.refuse("expect", "Each [[expect]] needs a 'code' and a 'reason'")
    return Expectation(choose("finding code", code, CODES), reason)


def _can_arise(code: str, cell: Cell) -> bool:
    # An engine that does not start fails a model's pooling cell with the same finding.
    return code.startswith(f"{cell.check}.") or (code, cell.check) == ("load.crash", "pooling")
