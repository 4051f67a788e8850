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
from vllm_compat.inputs.templates import template_of
from vllm_compat.run.session import Judged
from .. import exporters, matching, models, sources
from ..answer import Answer, Fix, Group
from ..case import Case
from ..reading.plain_errors import HTTP
from ..reading.tracebacks import Failure
from ..sentences import sentence
from . import runs

# The renderers' registry only loads the tokenizer, as the engine starts.
RENDERS = re.compile(r"chat_template|chat_utils|<template>|vllm/renderers/(?!registry)")
ABOUT_TURNS = re.compile(r"(?i)\broles?\b|\b(?:system|user|assistant) (?:message|turn)")


def answer(case: Case, failure: Failure) -> Answer | None:
    if not (is_about_template(failure) or _could_be_an_export(case, failure)):
        return None
    if not runs.releases(case):
        return None
    via = "vllm" if failure.within("vllm") else "transformers"
    tried: list[Judged] = []
    has_template = False
    for group in _groups(case, failure, via):
        cells, has_template = case.attempt(group), True
        if result := _reproduced(case, failure, group, cells):
            return result
        tried += cells
    if not case.report.conversations:
        case.account.ask(sentence("ask-messages"))
    case.account.ask(sentence("ask-template"))
    if not has_template:
        return Answer("needs-info", sentence("template-missing"), failure=failure)
    return runs.unmatched(case, failure, tried, is_faithful=bool(case.report.conversations))


def refusal(case: Case, failure: Failure) -> Answer | None:
    """Explain a template's `raise_exception`, which shows as a plain TemplateError or as a 400."""
    if (error := failure.error) is None or failure in case.traced or not error.message:
        return None
    is_answer = (
        failure.form == HTTP and ABOUT_TURNS.search(error.message) and "'loc'" not in error.message
    )
    if not (error.short_type == "TemplateError" or is_answer):
        return None
    cause = sentence("template-refuses", message=error.message[:200].rstrip("."))
    result = Answer("explained", cause, "template", failure, Fix(sentence("change-messages")))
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
    """Return whether the report's words point to an export, where its traceback says nothing."""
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
            entry = {"id": model.source, "options": model.options}
            yield {"models": [entry]} if model.options else {"templates": model.source}
        return
    base: Group = {}
    if model and (text := template_of(model).text_for({})):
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
    """Return the `messages` axis. The check tries every shape, but these first and as needed."""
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
    result = runs.of_finding(case, failure, group, judged, finding)
    # The finding's message says that the conversation is the user's, which ours may not be.
    where = sentence("at-template-line", line=finding.line) if finding.line else ""
    if finding.layer in ("client", "vllm"):
        where = sentence("before-template")
    result.cause = sentence("rendering-crashes", where=where)
    if finding.code == "template.refused":
        result.cause = sentence("conversation-refused", where=where)
    for other in sorted({str(f.error) for _, f in matches if not failure.error} - {finding.error}):
        result.remarks.append(f"With other messages, the same frames end in {other}")
    # An export that keeps the base's template is not to blame for it.
    is_changed = "base" not in group or finding.details.get("diff")
    if finding.layer == "template" and _was_exported(case) and is_changed:
        _blame_export(case, group, finding, result)
    return result


def _blame_export(case: Case, group: Group, finding: Finding, result: Answer) -> None:
    """Put the fault down to the exporter, and look for a later release whose template works."""
    project = exporters.PROJECT
    used, _, name = group["templates"].removeprefix(f"{project}==").partition(":")
    case.releases.settle(project, used)
    blame = sentence("exported-template", project=project, version=used, name=name)
    result.cause = blame + result.cause
    result.affected = f"models that {project} {used} exported with the {name} template"
    if result.fix:
        return
    result.fix = Fix(sentence("restore-template"))
    later = [version for version in sources.current(project) if Version(version) > Version(used)]
    for version in later[: case.settings.try_releases]:
        (judged,) = case.attempt({**group, "templates": f"{project}=={version}:{name}"}, keep=False)
        crashes = any(other.code == finding.code for other in judged.outcome.findings)
        if judged.result.has_verdict and not crashes:
            summary = sentence("export-again", project=project, version=version)
            result.fix = Fix(summary, {"verified": True})
            return
