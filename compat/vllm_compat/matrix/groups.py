"""Read one group's keys from the layers of a matrix file and the flags."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from vllm_compat.core.errors import UsageError, choose
from vllm_compat.core.secrets import HIDDEN
from vllm_compat.core.settings import CAPABILITIES, VIAS, Settings
from vllm_compat.inputs.clients import Client, find_client
from vllm_compat.inputs.conversations import read_conversations
from vllm_compat.inputs.deployments.reading import Deployment, find_deployments
from vllm_compat.inputs.exporters import Exporter, find_exporter
from vllm_compat.inputs.model_lookup import base_of, find_adapter, find_model
from vllm_compat.inputs.models import Model
from vllm_compat.inputs.parsers import find_parser
from vllm_compat.inputs.requests.reading import RequestFile, read_requests
from vllm_compat.inputs.templates import Template, find_template
from vllm_compat.inputs.trainers import Training, find_training
from vllm_compat.runtime.cards import NamedCard, find_card
from vllm_compat.runtime.environments.environment import Request
from vllm_compat.runtime.index import selection
from vllm_compat.runtime.index.builds.finding import names_build
from .tables import Table

AXES = (
    "models",
    "adapters",
    "gpus",
    "vllm",
    "transformers",
    "templates",
    "tool_parsers",
    "reasoning_parsers",
    "clients",
    "deployments",
    "requests",
    "exports",
    "checks",
    "via",
)
DEFAULTS = (
    "messages",
    "base",
    "require",
    "weights",
    "options",
    "config",
    "pooling_params",
    "trained_with",
)
MODEL_KEYS = ("id", "name", "weights", "options", "config", "pooling_params", "trained_with")
# Options that would load something other than the model under test.
RESERVED_OPTIONS = ("model", "load_format")
SECRET_KEYS = ("hf_token", "api_key", "token", "use_auth_token")
ONE_VERSION = re.compile(r"latest|=*\s*v?\d[^*,]*", re.IGNORECASE)
T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    """Tables from the most general to the most specific. The last to name a key decides it."""

    layers: tuple[Table, ...]
    settings: Settings
    known_checks: tuple[str, ...] = ()

    def table(self, key: str) -> Table:
        return next((t for t in reversed(self.layers) if key in t.values), self.layers[0])

    def texts(self, key: str) -> list[str]:
        table = self.table(key)
        return list(dict.fromkeys(table.versions(key) if key == "vllm" else table.texts(key)))

    def choices(self, key: str, what: str, valid: tuple[str, ...]) -> list[str]:
        return [choose(what, text, valid) for text in self.texts(key)]

    def checks(self) -> list[str]:
        """The checks that every layer allows, so that `--check` picks among a matrix's own."""
        allowed = list(self.known_checks)
        for table in self.layers:
            if "checks" in table.values:
                named = [choose("check", text, self.known_checks) for text in table.texts("checks")]
                allowed = [check for check in allowed if check in named]
        return allowed

    def vias(self) -> list[str]:
        default = list(VIAS) if self.texts("base") or self.texts("exports") else ["vllm"]
        return self.choices("via", "path", VIAS) or default

    def required(self) -> tuple[str, ...]:
        return tuple(self.choices("require", "capability", CAPABILITIES))

    def transformers(self) -> list[str]:
        specs = self.texts("transformers")
        return selection.select("transformers", specs) if specs else []

    @functools.cached_property
    def _named_versions(self) -> dict[str, list[str]]:
        return {
            project: selection.select(project, specs)
            for project in ("vllm", "transformers")
            if (
                specs := [
                    s for s in self.texts(project) if ONE_VERSION.fullmatch(s) or names_build(s)
                ]
            )
        }

    def names(self, request: Request) -> bool:
        """Return whether the user named this release and its pin, and no range or default led to them."""
        return bool(request.python) or (
            request.vllm in self._named_versions.get("vllm", ())
            and request.transformers in (None, *self._named_versions.get("transformers", ()))
        )

    def templates(self, key: str = "templates") -> list[Template]:
        return [find_template(text, self.table(key).origin.folder) for text in self.texts(key)]

    def base(self) -> Template | None:
        return self.templates("base")[0] if self.table("base").text("base") else None

    def exporters(self) -> list[Exporter]:
        return [find_exporter(text) for text in self.texts("exports")]

    def clients(self) -> list[Client]:
        return [
            find_client(text, self.table("clients").origin.folder) for text in self.texts("clients")
        ]

    def deployments(self) -> list[Deployment]:
        folder = self.table("deployments").origin.folder
        return [one for text in self.texts("deployments") for one in find_deployments(text, folder)]

    def requests(self) -> list[RequestFile]:
        folder = self.table("requests").origin.folder
        return [read_requests(text, folder) for text in self.texts("requests")]

    def conversations(self) -> list[dict[str, Any]]:
        folder = self.table("messages").origin.folder
        files = [folder / os.path.expanduser(text) for text in self.texts("messages")]
        return [request for file in files for request in read_conversations(file)]

    def models(self) -> list[Model]:
        return [self._model(entry) for entry in model_entries(self.table("models"))]

    def adapters(self) -> list[Model]:
        folder = self.table("adapters").origin.folder
        return self._look_up("adapters", lambda source: find_adapter(source, folder))

    def cards(self) -> list[NamedCard]:
        return self._look_up("gpus", find_card)

    def parsers(self, kind: str, environments: list[Request]) -> list[str]:
        """The names of tool or reasoning parsers, as vLLM spells them."""
        found = self._look_up(f"{kind}_parsers", lambda text: find_parser(kind, text, environments))
        return list(dict.fromkeys(found))

    def _look_up(self, key: str, find: Callable[[str], T]) -> list[T]:
        """Call `find` with each of the key's values, and give any error its place in the file."""
        found = []
        for text in self.texts(key):
            try:
                found.append(find(text))
            except UsageError as error:
                raise UsageError(f"{self.table(key).origin.place(text)}{error}") from None
        return found

    def base_model(self, adapter: Model) -> Model:
        """Look up the base that an adapter names, for a group that has no model."""
        entry = base_of(adapter)
        try:
            return self._model(Table(entry, self.table("adapters").origin))
        except UsageError as error:
            raise UsageError(f"Name the base of the adapter {adapter.source!r}. {error}") from None

    def _model(self, entry: Table) -> Model:
        *in_file, flags = self.layers
        layered = Group((*in_file, entry, flags), self.settings)
        options, overrides = (
            {name: value for table in layered.layers for name, value in table.mapping(key).items()}
            for key in ("options", "config")
        )
        # Engines load local folders and need no token, and options are shown in every report.
        options.pop("hf_token", None)
        for values in (options, overrides):
            values.update(dict.fromkeys(values.keys() & SECRET_KEYS, HIDDEN))
        if options.get("trust_remote_code") and not self.settings.trust_remote_code:
            raise entry.refuse(
                "trust_remote_code", "Remote code runs only with --trust-remote-code"
            )
        for name in set(RESERVED_OPTIONS) & set(options):
            raise entry.refuse(name, f"The engine option {name!r} cannot be set")
        source = entry.text("id")
        if source is None:
            raise entry.refuse(
                "models", "Each model needs an 'id': a hub id, a folder or arch:Name"
            )
        weights = layered.choices("weights", "kind of weights", ("miniature", "real"))
        try:
            model = find_model(
                source,
                entry.origin.folder,
                name=entry.text("name"),
                real_weights=weights == ["real"],
                options=options,
                overrides=overrides,
                releases=[spec for spec in self.texts("vllm") if spec.lower() != "declared"],
                python=self.settings.python,
            )
        except UsageError as error:
            raise UsageError(f"{entry.origin.place(source)}{error}") from None
        requests = layered.table("pooling_params").mappings("pooling_params")
        trained = layered._look_up("trained_with", layered._training)
        if len(trained) > 1:
            raise layered.table("trained_with").refuse("trained_with", "A model has one trainer")
        if not (requests or trained):
            return model
        return dataclasses.replace(
            model, requests=tuple(requests), trained_with=next(iter(trained), None)
        )

    def _training(self, source: str) -> Training:
        return find_training(source, self.table("trained_with").origin.folder)


def model_entries(table: Table) -> list[Table]:
    entries = [item if isinstance(item, dict) else {"id": item} for item in table.items("models")]
    return [Table(entry, table.origin).allow_only(MODEL_KEYS) for entry in entries]
