"""The template cells of a report, and what a crash in one of them means.

A template that a report quotes is code, and is never rendered. The candidates are what the
reporter's exporter writes, and the template of a model on the hub.
"""

import json
import re
from collections.abc import Iterator

from packaging.version import Version

from vllm_compat.checks.template.examples import by_capability
from vllm_compat.core.errors import UsageError
from vllm_compat.core.results import Finding
from vllm_compat.inputs.conversations import read_conversations
from vllm_compat.inputs.models import Model
from vllm_compat.inputs.templates import template_of
from . import exporters, matching, models, sources
from .answer import Answer, Fix, Group
from .case import Case
from .reading.tracebacks import Failure
from .sentences import sentence

# The renderers' registry only loads the tokenizer, as the engine starts.
RENDERS = re.compile(r"chat_template|chat_utils|<template>|vllm/renderers/(?!registry)")


def is_about_template(failure: Failure) -> bool:
    places = (f"{frame.file} {frame.function} {frame.code}" for frame in failure.frames)
    is_jinja = failure.error is not None and failure.error.type.startswith("jinja2.")
    return is_jinja or any(map(RENDERS.search, places))


def _was_exported(case: Case) -> bool:
    return exporters.PROJECT in case.report.clients and case.report.speaks_of_export


def may_be_at_fault(case: Case, failure: Failure) -> bool:
    """Return whether the traceback points to the template, or says nothing where the words do."""
    is_vague = not matching.library_frames(failure.frames)
    by_words = is_vague and _was_exported(case) and bool(case.report.capabilities)
    return by_words or is_about_template(failure)


def groups(case: Case, failure: Failure | None) -> Iterator[Group]:
    is_own_call = failure and may_be_at_fault(case, failure) and not failure.within("vllm")
    via = "transformers" if is_own_call else "vllm"
    model = next(models.on_hub(case), None)
    subjects = list(_exported(case, model) if failure and _was_exported(case) else ())
    if model and model.kind == "generate" and "chat_template" not in case.report.options:
        entry = {"id": model.source, "options": model.options}
        subjects.append({"templates": model.source} if model.has_own_code else {"models": [entry]})
    for subject in subjects:
        yield {**subject, "via": via, **_messages(case, via), "checks": ["template"]}


def _exported(case: Case, model: Model | None) -> Iterator[Group]:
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
    try:
        if given := case.report.conversations:
            read_conversations(case.folder.path / _written(case, given))
    except UsageError:
        given = []
    if given:
        case.account.note("read", "The messages are those in the report.")
    # A server that renders by itself may first bring a request into its vendor's shape.
    kinds = case.report.capabilities if via == "transformers" or not given else []
    if not given:
        first = f", starting with {', '.join(kinds)}" if kinds else ""
        case.account.note("assumed", f"The messages are not given; many shapes were tried{first}.")
    conversations = given + [by_capability(via)[kind] for kind in kinds]
    return {"messages": _written(case, conversations)} if conversations else {}


def _written(case: Case, conversations: object) -> str:
    return case.folder.write_input("messages", ".json", json.dumps(conversations, indent=1) + "\n")


def describe(case: Case, group: Group, finding: Finding, result: Answer) -> None:
    """Word the answer for a crash of the template check."""
    # The finding's message says that the conversation is the user's, which ours may not be.
    where = sentence("at-template-line", line=finding.line) if finding.line else ""
    if finding.layer in ("client", "vllm"):
        where = sentence("before-template")
    result.cause = sentence("rendering-crashes", where=where)
    if finding.code == "template.refused":
        result.cause = sentence("conversation-refused", where=where)
    # An export that keeps the base's template is not to blame for it.
    is_changed = "base" not in group or finding.details.get("diff")
    if finding.layer == "template" and "==" in group.get("templates", "") and is_changed:
        _blame_export(case, group, finding, result)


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
        (judged,) = case.attempt({**group, "templates": f"{project}=={version}:{name}"})
        crashes = any(other.code == finding.code for other in judged.outcome.findings)
        if judged.result.has_verdict and not crashes:
            summary = sentence("export-again", project=project, version=version)
            result.fix = Fix(summary, {"verified": True})
            return
