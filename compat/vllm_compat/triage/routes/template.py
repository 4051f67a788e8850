"""A crash while a chat template is rendered: the template check.

A template that a report quotes is code, and is never rendered. The candidates are what the
reporter's exporter writes, and the template of a model on the hub.
"""

import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.version import Version

from vllm_compat.checks.template.examples import by_capability
from vllm_compat.core.errors import UsageError
from vllm_compat.core.results import SEVERITIES, Finding
from vllm_compat.inputs.conversations import read_conversations
from vllm_compat.inputs.templates import find_template
from vllm_compat.run.session import Judged
from .. import exporters, matching, models, sources
from ..account import Answer, Group, advice
from ..case import Case
from ..reading.told import HTTP
from ..reading.tracebacks import Failure
from . import runs

# The renderers' registry only loads the tokenizer, as the engine starts.
RENDERS = re.compile(r"chat_template|chat_utils|<template>|vllm/renderers/(?!registry)")
ABOUT_TURNS = re.compile(r"(?i)\broles?\b|\b(?:system|user|assistant) (?:message|turn)")
RESHAPE = "Change the messages as it says, or serve with a `--chat-template` that takes them."
RESTORE = "Copy `chat_template` from the base model's tokenizer_config.json into the exported one."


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


def refusal(case: Case, failure: Failure) -> Answer | None:
    """A template's own `raise_exception` reaches the user as a plain TemplateError, or as a 400."""
    if (error := failure.error) is None or failure in case.traced or not error.message:
        return None
    is_answer = (
        failure.form == HTTP and ABOUT_TURNS.search(error.message) and "'loc'" not in error.message
    )
    if not (error.short_type == "TemplateError" or is_answer):
        return None
    cause = (
        f"The model's chat template refuses this conversation: {error.message[:200].rstrip('.')}."
    )
    result = Answer("explained", cause, "template", failure, fix=advice(RESHAPE))
    result.evidence = (
        "Neither vLLM nor transformers has this message in the releases that were read."
    )
    return result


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
        shared = shared or {"via": via, **_messages(case, via), "checks": ["template"]}
        yield {**runs.environment(case, runs.releases(case)[0]), **subject, **shared}


def _subjects(case: Case) -> Iterator[Group]:
    model = next(models.on_hub(case), None)
    if not _was_exported(case):
        if model:
            case.account.note("read", f"The template is that of {model.source}.")
            yield {"templates": model.source}
        return
    base: Group = {}
    if model and (text := find_template(model.source, case.folder.path).text_for({})):
        # As a file, so that the export needs none of the model's own code.
        base["base"] = case.folder.write_input("base", ".jinja", text)
        case.account.note(
            "assumed", f"The base is {model.source}, whose template is in {base['base']}."
        )
    for version in case.releases.of(exporters.PROJECT).versions:
        if name := exporters.template_name(case, version):
            case.account.note("assumed", "An export of a miniature writes the same template.")
            yield {"templates": f"{exporters.PROJECT}=={version}:{name}", **base}


def _messages(case: Case, via: str) -> Group:
    """The check tries every shape anyway. These come first, and count as needed."""
    given = case.report.conversations if _are_whole(case.report.conversations) else []
    if given:
        case.account.note("read", "The messages are those in the report.")
    # A server that renders by itself may first bring a request into its vendor's shape.
    kinds = case.report.capabilities if via == "transformers" or not given else []
    if not given:
        first = f", starting with {', '.join(kinds)}" if kinds else ""
        case.account.note("assumed", f"The messages are not given; many shapes were tried{first}.")
    conversations = given + [by_capability(via)[kind] for kind in kinds]
    if not conversations:
        return {}
    return {"messages": case.folder.write_input("messages", ".json", _as_json(conversations))}


def _are_whole(conversations: list[dict[str, Any]]) -> bool:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", errors="backslashreplace") as file:
        file.write(_as_json(conversations))
        file.flush()
        try:
            return bool(read_conversations(Path(file.name)))
        except UsageError:
            return False


def _as_json(conversations: object) -> str:
    return json.dumps(conversations, indent=1) + "\n"


def _reproduced(case: Case, failure: Failure, group: Group, cells: list[Judged]) -> Answer | None:
    matches = runs.same_crashes(failure, cells)
    # Every crash of a template has the same outer frames, so one on an odd conversation that the
    # report does not speak of says nothing about a traceback without its end.
    if failure.error is None:
        matches = [match for match in matches if match[1].severity == "error"]
    if not matches:
        return None
    judged, finding = min(matches, key=lambda match: SEVERITIES.index(match[1].severity))
    result = runs.reproduced(case, failure, group, judged, finding)
    # The rest says that the conversation is the user's, which ours may not be.
    result.cause = finding.message.partition(", and ")[0].rstrip(".") + "."
    for other in sorted({str(f.error) for _, f in matches if not failure.error} - {finding.error}):
        result.remarks.append(f"With other messages, the same frames end in {other}")
    # An export that keeps the base's template is not to blame for it.
    is_changed = "base" not in group or finding.details.get("diff")
    if finding.layer == "template" and _was_exported(case) and is_changed:
        _blame_export(case, group, finding, result)
    return result


def _blame_export(case: Case, group: Group, finding: Finding, result: Answer) -> None:
    requirement, _, name = group["templates"].partition(":")
    version = requirement.partition("==")[2]
    case.releases.settle(exporters.PROJECT, version)
    result.cause = (
        f"The fault is in the exported template, and not in vLLM: {exporters.PROJECT} {version} "
        f"writes its own {name} template into the model. {result.cause}"
    )
    result.affected = f"models that {exporters.PROJECT} {version} exported with the {name} template"
    result.fix = result.fix or _later_export(case, group, finding) or advice(RESTORE)


def _later_export(case: Case, group: Group, finding: Finding) -> dict[str, Any] | None:
    requirement, _, name = group["templates"].partition(":")
    used = Version(requirement.partition("==")[2])
    later = [version for version in sources.current(exporters.PROJECT) if Version(version) > used]
    for version in later[: case.settings.try_releases]:
        other = {**group, "templates": f"{exporters.PROJECT}=={version}:{name}"}
        (judged,) = case.attempt(other, keep=False)
        crashes = [f for f in judged.outcome.findings if f.code == finding.code]
        if judged.result.status in ("pass", "fail") and not crashes:
            summary = (
                f"Export again with {exporters.PROJECT} {version}; rendering then does not crash."
            )
            return {"summary": summary, "verified": True}
    return None
