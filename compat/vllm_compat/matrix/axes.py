"""The values on each axis of one group of a matrix."""

import dataclasses
import itertools

from packaging.version import Version

from vllm_compat.core.errors import UsageError
from vllm_compat.inputs.clients import Client
from vllm_compat.inputs.deployments.reading import Deployment
from vllm_compat.inputs.exporters import PEFT, Exporter
from vllm_compat.inputs.models import Model
from vllm_compat.inputs.runnable_clients import RunnableClient, find_runnable
from vllm_compat.inputs.templates import Template
from vllm_compat.runtime.environments.environment import Request, inspect_interpreter
from vllm_compat.runtime.index import selection
from vllm_compat.runtime.index.builds.build import is_folder
from . import patterns
from .cells import Cell, Needs
from .groups import Group

READABLE_RELEASES = ">=0.4.2"


class Axes:
    """Every name of a group, looked up. Each check makes its cells from these."""

    def __init__(self, group: Group, deployment: Deployment | None = None) -> None:
        self.group, self.cards, self.deployment = group, group.cards(), deployment
        # Read here too, so that a wrong value is refused whichever checks are chosen.
        for read in (group.required, group.vias, group.base):
            read()
        self.conversations, self.requests = group.conversations(), group.requests()
        models, self.templates, self.clients = group.models(), group.templates(), group.clients()
        adapted = _with_adapters(group, models)
        if not models:
            models = list({base.name: base for base, _ in adapted}.values())
        if adapted:  # It is the adapter that was trained so, and not its base.
            models = [dataclasses.replace(model, trained_with=None) for model in models]
        if (exporters := group.exporters()) and not models:
            raise UsageError("An export needs a model to start from; name one.")
        self.models = [variant for model in models for variant in _variants(model, exporters)]
        self.models += [base.with_adapter(adapter) for base, adapter in adapted]
        self._sources = {model.source for model in self.models}
        self._is_declared = [spec.lower() for spec in group.texts("vllm")] == ["declared"]
        self.environments: list[Request] = []
        if not self._is_declared:
            self.environments = _environments(group, group.texts("vllm") or ["latest"])
        elif self.models or self.templates or not self.clients:
            raise UsageError(
                "vllm 'declared' is a client's own range, so it goes with clients alone."
            )
        elif group.settings.python:
            raise UsageError("--python has one release, so it cannot be used with vllm 'declared'.")
        self.runnable_clients: dict[Client, RunnableClient] = {
            client: runnable
            for client in self.clients
            if self.models and (runnable := find_runnable(client))
        }
        self.tool_parsers, self.reasoning_parsers = (
            group.parsers(kind, self.environments) for kind in ("tool", "reasoning")
        )
        self._places = {request: place for place, request in enumerate(self.environments)}
        self._models_on: dict[Request, dict[Model, int]] = {}

    def models_on(self, request: Request) -> dict[Model, int]:
        """The models, with each pattern expanded for this release, and the place of each."""
        if request not in self._models_on:
            expanded = patterns.expand(self.models, request)
            self._models_on[request] = {model: place for place, model in enumerate(expanded)}
        return self._models_on[request]

    def chats(self) -> list[tuple[Model | None, Template | None]]:
        """Each model with each template, or whichever of the two is named."""
        # An `arch:` pattern's model has a generated template, and an adapter has its base's.
        models = [m for m in self.models if not (patterns.is_pattern(m.source) or m.sends_adapter)]
        if not self.templates:
            return [(model, None) for model in models if model.kind == "generate"]
        if not models:
            return [(None, template) for template in self.templates]
        return list(itertools.product(models, self.templates))

    def releases_for(self, client: Client) -> list[Request]:
        """The releases against which a client's source is read."""
        environments = self.environments
        if self._is_declared:
            environments = _environments(self.group, [_declared_range(client)])
        elif not (self.models or self.templates or self.group.texts("vllm")):
            environments = _environments(self.group, [READABLE_RELEASES])
        return list(dict.fromkeys(Request(e.vllm, python=e.python) for e in environments))

    def names_subject(self, cell: Cell) -> bool:
        """Return whether the user asked for this very cell's model, template or client.

        A pattern's models come unasked. So does a model's own template, as long as it is only
        checked beside the load: a base model is complete without one.
        """
        asks_for_chat = cell.template or cell.base or cell.conversations or cell.required
        if cell.via and not asks_for_chat and "load" in self.group.checks():
            return False
        return cell.model is None or cell.model.source in self._sources

    def order(self, cell: Cell) -> tuple[int, ...]:
        """A sort key: release by release, with a model's engine cells together, and the sources last."""
        release = cell.environment.without_client if cell.runnable else cell.environment
        if cell.reads_source or release not in self._places:
            return (len(self._places),)
        if cell.needs is not Needs.ENGINE or cell.model is None:
            return self._places[release], 1
        place = self.models_on(release).get(cell.model, 0)
        return self._places[release], 0, place, cell.client is not None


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


def _declared_range(client: Client) -> str:
    """Return the range that the client declares, or else the last ten releases."""
    if client.declared is None:
        return f">={selection.select('vllm', ['all'])[-10:][0]}"
    return f"{client.declared},{READABLE_RELEASES}"


def _environments(group: Group, specs: list[str]) -> list[Request]:
    """Return each release of `specs` with each of the group's pins, or else that of `--python`."""
    settings = group.settings
    if settings.python is None:
        pins: list[str | None] = [*group.transformers()] or [None]
        releases = selection.select("vllm", specs)
        if (settings.require_gpu or settings.device == "cuda") and any(map(is_folder, releases)):
            raise UsageError(
                "A source folder is not compiled, so it cannot run on a GPU; build a wheel."
            )
        return [Request(vllm, pin, settings.resolve) for vllm in releases for pin in pins]
    if settings.resolve != "release":
        raise UsageError("--python installs nothing, so it cannot be used with --resolve.")
    existing = inspect_interpreter(settings.python)
    for project in ("vllm", "transformers"):
        specs, installed = group.layers[-1].texts(project), existing.packages.get(project, "0")
        version = Version(installed).public
        if specs and version not in specs and version not in selection.select(project, specs):
            raise UsageError(
                f"{settings.python!r} has {project} {installed}, not {', '.join(specs)}."
            )
    return [Request(existing.packages["vllm"], python=existing.python)]
