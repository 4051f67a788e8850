"""Everything that is read from a report."""

import re
from dataclasses import dataclass
from typing import Any

from . import launch, messages
from .text import plain
from .tracebacks import Failure, find_failures
from .versions import find_clients, find_versions

MAX_PACKAGES = 12
OUT_OF_MEMORY = re.compile(
    r"out[ -]of[ -]memory|\boom\b|[显内]存(?:不足|不够|溢出)|爆显存", re.I | re.A
)
SERVER = re.compile(r"vllm serve|vllm\.entrypoints\.openai|vllm-openai")


@dataclass(frozen=True)
class Report:
    versions: dict[str, list[str]]
    failures: list[Failure]
    clients: list[str]
    architectures: list[str]
    models: list[str]
    model_types: list[str]
    labels: int | None
    options: dict[str, Any]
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
    failures = find_failures(text)
    innermost_first = (frame for failure in failures for frame in reversed(failure.frames))
    packages = dict.fromkeys(
        f.package for f in innermost_first if f.package not in (None, "python")
    )
    return Report(
        versions=find_versions(text, [str(package) for package in packages][:MAX_PACKAGES]),
        failures=failures,
        clients=find_clients(text),
        architectures=launch.find_architectures(text),
        models=launch.find_models(text),
        model_types=launch.find_model_types(text),
        labels=launch.find_labels(text),
        options=launch.find_options(text),
        not_rebuilt=launch.find_not_rebuilt(text),
        template=launch.find_template(text),
        conversations=messages.find_conversations(text),
        capabilities=messages.find_capabilities(text),
        names_vllm="vllm" in text.lower(),
        uses_server=bool(SERVER.search(text)),
        speaks_of_scores=bool(launch.SCORES.search(text)),
        speaks_of_export=bool(launch.EXPORTED.search(text)),
        speaks_of_memory=bool(OUT_OF_MEMORY.search(text)),
    )
