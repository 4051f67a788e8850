"""Everything that is read from a report."""

import re
from dataclasses import dataclass
from typing import Any

from . import command, conversations, launch, plain_errors
from .plain_errors import HTTP, LOG, QUOTE, USAGE
from .text import plain
from .tracebacks import Failure, find_failures
from .versions import find_clients, find_versions

MAX_PACKAGES = 12
OUT_OF_MEMORY = re.compile(
    r"out[ -]of[ -]memory|\boom\b|[显内]存(?:不足|不够|溢出)|爆显存", re.I | re.A
)
CHINESE, LEAST_CHINESE = re.compile("[\u4e00-\u9fff]"), 3
# Issue forms have their headings and boxes in two languages.
FORM_LINE = re.compile(r"(?m)^(?:#{1,4}|- \[.\]) [^\n]{0,200} / [^\n]{0,200}")
HTTP_ERROR = re.compile(r"openai\.|\w*(BadRequest|APIStatus|HTTP)")
SERVER = re.compile(r"vllm serve|vllm\.entrypoints\.openai|vllm-openai")


@dataclass(frozen=True)
class Report:
    versions: dict[str, list[str]]
    failures: list[Failure]
    quoted: list[Failure]  # What may be a message, if a release turns out to have its words.
    flags: dict[str, str | None]
    adapters: list[str]
    card: str | None
    writer: str | None
    has_config: bool
    is_chinese: bool
    clients: list[str]
    architectures: list[str]
    models: list[str]
    model_types: list[str]
    labels: int | None
    options: dict[str, Any]
    revisions: dict[str, str]
    not_rebuilt: list[str]
    template: str | None
    conversations: list[dict[str, Any]]
    capabilities: list[str]
    names_vllm: bool
    uses_server: bool
    speaks_of_scores: bool
    speaks_of_export: bool
    speaks_of_memory: bool


def read(pasted: str) -> Report:
    text = plain(pasted)
    stated, raised = plain_errors.find(pasted), find_failures(text)
    # A client's exception only carries the server's answer.
    carriers = [f for f in raised if stated[HTTP] and f.error and HTTP_ERROR.match(f.error.type)]
    failures = [*stated[USAGE], *(f for f in raised if f not in carriers), *stated[HTTP], *carriers]
    innermost_first = (frame for failure in failures for frame in reversed(failure.frames))
    packages = dict.fromkeys(
        f.package for f in innermost_first if f.package not in (None, "python")
    )
    return Report(
        versions=find_versions(text, [str(package) for package in packages][:MAX_PACKAGES]),
        failures=failures,
        quoted=[] if failures else [*stated[LOG], *stated[QUOTE]],
        flags=command.find_flags(text),
        adapters=command.find_adapters(text),
        card=command.find_card(text),
        writer=command.find_writer(text),
        has_config=bool(re.search(r'"(?:architectures|model_type)" ?:', text)),
        is_chinese=len(CHINESE.findall(FORM_LINE.sub("", text), 0, 100_000)) >= LEAST_CHINESE,
        clients=find_clients(text),
        architectures=launch.find_architectures(text),
        models=launch.find_models(text),
        model_types=launch.find_model_types(text),
        labels=launch.find_labels(text),
        options=launch.find_options(text),
        revisions=launch.find_revisions(text),
        not_rebuilt=launch.find_not_rebuilt(text),
        template=launch.find_template(text),
        conversations=conversations.find_conversations(text),
        capabilities=conversations.find_capabilities(text),
        names_vllm="vllm" in text.lower(),
        uses_server=bool(SERVER.search(text)),
        speaks_of_scores=bool(launch.SCORES.search(text)),
        speaks_of_export=bool(launch.EXPORTED.search(text)),
        speaks_of_memory=bool(OUT_OF_MEMORY.search(text)),
    )
