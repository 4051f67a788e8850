"""The cells of one group: the product of its axes."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from packaging.version import Version

from ..clients.installing import Live, find_live
from ..environments.environment import Request, inspect_interpreter
from ..errors import UsageError
from ..index import selection
from ..subjects.clients import Client
from ..subjects.exporters import PEFT, Exporter
from ..subjects.models import Model
from ..subjects.templates import Template
from . import patterns
from .cells import Cell
from .groups import Group

READABLE_RELEASES = ">=0.4.2"


def product(group: Group) -> Iterator[Cell]:
    checks = group.checks()
    if not checks:
        return
    models, templates, clients = group.models(), group.templates(), group.clients()
    adapted = _with_adapters(group, models)
    if not models:
        models = list({base.name: base for base, _ in adapted}.values())
    if (exporters := group.exporters()) and not models:
        raise UsageError("An export needs a model to start from; name one.")
    models = [variant for model in models for variant in _variants(model, exporters)]
    models += [base.with_adapter(adapter) for base, adapter in adapted]
    is_declared = [spec.lower() for spec in group.texts("vllm")] == ["declared"]
    if is_declared and (models or templates or not clients):
        raise UsageError("vllm 'declared' is a client's own range, so it goes with clients alone.")
    if is_declared and group.settings.python:
        raise UsageError("--python has one release, so it cannot be used with vllm 'declared'.")
    environments = [] if is_declared else _environments(group, group.texts("vllm") or ["latest"])
    lives = {client: live for client in clients if models and (live := find_live(client))}
    chat = _template_settings(group)
    for environment in environments:
        for model in patterns.expand(models, environment):
            yield from (
                cell for cell in _engine_cells(model, lives, environment) if cell.check in checks
            )
        for owner, template in _chats(models, templates) if "template" in checks else ():
            yield from (
                Cell("template", environment, owner, template, **settings) for settings in chat
            )
    for client in clients if "signature" in checks else ():
        if client in lives and lives[client].is_route:
            continue
        if is_declared:
            environments = _environments(group, [_declared_range(client)])
        elif not (models or templates or group.texts("vllm")):
            environments = _environments(group, [READABLE_RELEASES])
        for request in dict.fromkeys(Request(e.vllm, python=e.python) for e in environments):
            yield Cell("signature", request, client=client)


def _with_adapters(group: Group, models: list[Model]) -> list[tuple[Model, Model]]:
    """Each adapter with each model, or else with the base that it names."""
    pairs = [
        (base, adapter)
        for adapter in group.adapters()
        for base in models or [group.base_model(adapter)]
    ]
    for base, _ in pairs:
        if base.is_bare_adapter or patterns.is_pattern(base.source):
            raise UsageError(f"An adapter needs one whole model as its base, not {base.source!r}.")
    return pairs


def _engine_cells(model: Model, lives: dict[Client, Live], environment: Request) -> Iterator[Cell]:
    checks = ["load"] if model.kind == "generate" else ["load", "pooling"]
    yield from (Cell(check, environment, model) for check in checks)
    if not model.sends_adapter:  # No driver sends an adapter.
        for client, live in lives.items():
            yield Cell(checks[-1], live.beside(environment), model, client=client, live=live)


def _template_settings(group: Group) -> list[dict[str, Any]]:
    shared = {
        "base": group.base(),
        "messages": "+".join(group.texts("messages")) or None,
        "conversations": group.conversations(),
        "required": group.required(),
    }
    return [{"via": via, **shared} for via in group.vias()]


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
    # The template of an `arch:` pattern's model is a generated one, and an adapter's is its base's.
    models = [m for m in models if not (patterns.is_pattern(m.source) or m.sends_adapter)]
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
