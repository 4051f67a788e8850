"""One check of one combination."""

import enum
import functools
from dataclasses import dataclass, field
from typing import Any

from vllm_compat.core.files import digest
from vllm_compat.inputs.clients import Client
from vllm_compat.inputs.deployments.reading import Deployment
from vllm_compat.inputs.models import Model
from vllm_compat.inputs.requests.reading import RequestFile
from vllm_compat.inputs.runnable_clients import RunnableClient
from vllm_compat.inputs.servers import RunningServer
from vllm_compat.inputs.suites import ProjectTest
from vllm_compat.inputs.templates import Template
from vllm_compat.runtime.cards import NamedCard
from vllm_compat.runtime.environments.environment import Request


class Needs(enum.Enum):
    """What a check's cells need, which decides how they are scheduled, marked and reused."""

    ENGINE = "a running engine, on a GPU where there is one"
    ENVIRONMENT = "the installed release"
    SOURCES = "only the release's source"
    SERVER = "a server that the user runs"


@dataclass(frozen=True)
class Expectation:
    code: str  # A finding's code, or "unsupported".
    reason: str


@dataclass(frozen=True, eq=False)
class Cell:
    check: str
    environment: Request
    model: Model | None = None
    template: Template | None = None
    via: str | None = None
    client: Client | None = None
    base: Template | None = None
    messages: str | None = None
    conversations: list[dict[str, Any]] = field(default_factory=list)
    required: tuple[str, ...] = ()
    expected: tuple[Expectation, ...] = ()
    # How `client` is run, in a cell that does not just read it.
    runnable: RunnableClient | None = None
    # The card for which the model is rehearsed.
    for_gpu: NamedCard | None = None
    # A parser's name, "auto" or "none".
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    # The server that it is a part of, and the release from which that is being moved.
    deployment: Deployment | None = None
    baseline: Request | None = None
    requests: RequestFile | None = None
    # A server that runs, and another with which it is compared.
    server: RunningServer | None = None
    against: RunningServer | None = None
    # What a fix has the caller add to each request.
    request: dict[str, Any] = field(default_factory=dict)
    # One of the user's own tests.
    test: ProjectTest | None = None
    # Why it is `untested`, where that is known before anything is installed.
    obstacle: str | None = None
    # Planning fills these in. `is_named` is what `CellResult.named` reports.
    needs: Needs = Needs.ENGINE
    is_named: bool = False

    @property
    def reads_source(self) -> bool:
        return self.needs is Needs.SOURCES

    @functools.cached_property
    def row(self) -> str:
        """The cell's name without its check and its release."""
        parts = [
            self.test and self.test.name,
            self.server and self.server.url,
            self.against and f"against {self.against.url}",
            self.requests and self.requests.source,
            self.deployment and self.deployment.name,
            self.model and self.model.name,
            self.for_gpu and f"for {self.for_gpu.source}",
            self.client and self.client.source,
            self.template and self.template.source,
            self.tool_parser and f"tool parser {self.tool_parser}",
            self.reasoning_parser and f"reasoning parser {self.reasoning_parser}",
            self.base and f"base {self.base.source}",
            self.messages and f"with {self.messages}",
            self.via == "transformers" and "via transformers",
            self.required and f"requiring {'+'.join(self.required)}",
            self.environment.transformers and f"transformers {self.environment.transformers}",
            self.environment.resolve == "today" and "resolved today",
        ]
        return ", ".join(part for part in parts if isinstance(part, str))

    @property
    def id(self) -> str:
        return f"{self.check}[{self.row}, vllm {self.environment.vllm}]"

    @property
    def fingerprint(self) -> str:
        """A digest of the contents of the inputs, where `id` has only their names."""
        templates = [
            template
            and (
                template.variants,
                template.exporter,
                template.model and template.model.fingerprint,
            )
            for template in (self.template, self.base)
        ]
        subjects = [subject and subject.fingerprint for subject in (self.model, self.client)]
        driver = self.runnable and self.runnable.driver and self.runnable.driver.source
        subjects += [self.deployment.fingerprint, repr(self.baseline)] if self.deployment else []
        subjects += [self.requests.fingerprint, repr(self.baseline)] if self.requests else []
        return digest(self.id, subjects, templates, self.conversations, driver)
