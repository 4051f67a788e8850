"""A crash while a chat template is rendered: the template check.

A template that a report quotes is code, and is never rendered. The candidates are what the
reporter's exporter writes, and the template of a model on the hub.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from ...errors import UsageError
from ...results import SEVERITIES, Finding
from ...session import Judged
from ...subjects.conversations import read_conversations
from ...templates.examples import by_capability
from .. import exporters, matching, models
from ..account import Answer, Group, advice
from ..case import Case
from ..reading.tracebacks import Failure
from . import runs

RENDERS = re.compile(r"chat_template|chat_utils|<template>|vllm/renderers/")


def answer(case: Case, failure: Failure) -> Answer | None:
    if not (is_about_template(failure) or _could_be_an_export(case, failure)):
        return None
    if not runs.releases(case):
        return None
    via = "vllm" if failure.within("vllm") else "transformers"
    tried: list[Judged] = []
    groups = 0
    for group in _groups(case, failure, via):
        groups += 1
        cells = case.attempt(group)
        if result := _reproduced(case, failure, group, cells):
            return result
        tried += cells
    if not case.report.conversations:
        case.account.ask("Which messages and tools does the failing request have, as JSON?")
    case.account.ask(
        "Where does the model's chat template come from: which model on the hub, or which tool, "
        "version and template name exported it?"
    )
    if not groups:
        cause = "It fails while the chat template is rendered, and we do not have that template."
        return Answer("needs-info", cause, failure=failure)
    return runs.unmatched(case, failure, tried, is_faithful=bool(case.report.conversations))


def is_about_template(failure: Failure) -> bool:
    places = (f"{frame.file} {frame.function} {frame.code}" for frame in failure.frames)
    is_jinja = failure.error is not None and failure.error.type.startswith("jinja2.")
    return is_jinja or any(map(RENDERS.search, places))


def _was_exported(case: Case) -> bool:
    return exporters.PROJECT in case.report.clients and case.report.speaks_of_export


def _could_be_an_export(case: Case, failure: Failure) -> bool:
    """The traceback does not say where it failed, but the words do."""
    is_vague = not matching.library_frames(failure.frames)
    return is_vague and _was_exported(case) and bool(case.report.capabilities)


def _groups(case: Case, failure: Failure, via: str) -> Iterator[Group]:
    shared: Group | None = None
    for subject in _subjects(case):
        shared = shared or {"via": via, **_messages(case, via), "checks": "template"}
        yield {**runs.environment(case, runs.releases(case)[0]), **subject, **shared}


def _subjects(case: Case) -> Iterator[Group]:
    if _was_exported(case):
        for version in case.releases.of(exporters.PROJECT).versions:
            if name := exporters.template_name(case, version):
                case.account.note("assumed", "The export was repeated on a miniature model.")
                yield {"templates": f"{exporters.PROJECT}=={version}:{name}"}
    elif model := models.from_hub(case):
        case.account.note("read", f"The template is that of {model.source}.")
        yield {"templates": model.source}


def _messages(case: Case, via: str) -> Group:
    """The check tries every shape anyway. These come first, and count as needed."""
    if case.report.conversations:
        name = case.folder.write_input("messages", ".json", _as_json(case.report.conversations))
        try:
            read_conversations(case.folder.path / name)
        except UsageError:
            case.account.note("assumed", "The messages in the report are not a whole conversation.")
        else:
            case.account.note("read", f"The messages are in {name}.")
            return {"messages": name}
    kinds = case.report.capabilities
    first = f", starting with {', '.join(kinds)}" if kinds else ""
    case.account.note("assumed", f"The messages are not given; usual shapes were tried{first}.")
    if not kinds:
        return {}
    examples = by_capability(via)
    text = _as_json([examples[kind] for kind in kinds])
    return {"messages": case.folder.write_input("messages", ".json", text)}


def _as_json(conversations: object) -> str:
    return json.dumps(conversations, indent=1) + "\n"


def _reproduced(case: Case, failure: Failure, group: Group, cells: list[Judged]) -> Answer | None:
    matches = [
        (judged, finding)
        for judged in cells
        for finding in judged.outcome.findings
        if matching.is_same_crash(failure, finding)
    ]
    # Every crash of a template has the same outer frames, so one on an odd conversation that the
    # report does not speak of says nothing about a traceback without its end.
    if failure.error is None:
        matches = [match for match in matches if match[1].severity == "error"]
    if not matches:
        return None
    judged, finding = min(matches, key=lambda match: SEVERITIES.index(match[1].severity))
    result = runs.reproduced(case, failure, group, judged, finding)
    for other in {f.error for _, f in matches if failure.error is None} - {finding.error}:
        result.remarks.append(f"With other messages, the same frames end in {other}")
    if finding.layer == "template" and _was_exported(case):
        _blame_export(case, group, finding, result)
    return result


def _blame_export(case: Case, group: Group, finding: Finding, result: Answer) -> None:
    requirement, _, name = group["templates"].partition(":")
    version = requirement.partition("==")[2]
    case.releases.settle(exporters.PROJECT, version)
    result.cause = (
        f"The fault is in the exported template, and not in vLLM: {exporters.PROJECT} {version} "
        f"writes its own {name} template into the model. {finding.message}"
    )
    result.affected = f"models that {exporters.PROJECT} {version} exported with the {name} template"
    result.fix = result.fix or advice(
        "Copy `chat_template` from the base model's tokenizer_config.json into the exported one."
    )
