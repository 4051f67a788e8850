"""Take a report through the routes, cheapest first, to one answer, and save that."""

from collections.abc import Callable, Sequence
from typing import Any

from vllm_compat.core.errors import NoVerdict, UsageError
from vllm_compat.core.results import Results
from . import models, reply, scope, sources
from .answer import Answer, Fix, Group
from .callers import projects_in
from .case import Case
from .error_messages import misfit_of
from .folder import MATRIX_FILE, REPLY_FILE, matrix_text
from .reading.report import Report
from .reading.tracebacks import Failure
from .routes import (
    config_key,
    engine,
    flags,
    message,
    missing_name,
    runs,
    signature,
    template,
    unknown_model,
    weights,
    within_client,
)
from .sentences import Text, sentence

Route = Callable[[Case, Failure], Answer | None]
READING = (
    flags.answer,
    signature.answer,
    within_client.answer,
    missing_name.answer,
    unknown_model.answer,
    weights.answer,
    config_key.answer,
    message.answer,
)
RUNNING = (template.answer, engine.answer)
# Where a log has many errors, the later ones follow from the first.
MAX_FAILURES = 3


def investigate(case: Case) -> Answer:
    """Return the report's answer. Where it is not settled, the account has the questions."""
    report = case.report
    case.account.packages.update({name: found[0] for name, found in report.versions.items()})
    if stated := ", ".join(f"{name} {found[0]}" for name, found in report.versions.items()):
        case.account.note("read", f"Versions: {stated}.")
    try:
        result = _answer(case)
    except (NoVerdict, UsageError) as stop:
        result = Answer("needs-info", sentence("stopped", reason=stop))
        case.trouble = stop
    if result.verdict in ("needs-info", "not-reproduced"):
        result.cause = sum(dict.fromkeys(case.account.known), Text()) + result.cause
        _ask_what_is_missing(case, result)
    return result


def _answer(case: Case) -> Answer:
    report = case.report
    outside = _out_of_scope(report)
    failures = [
        failure
        for failure in report.failures
        if not (scope.machine_trouble(failure) or scope.is_unrelated(failure, report))
    ][:MAX_FAILURES]
    # After the machine has failed, other errors follow. Only a misfit stands by itself.
    if outside and not any(misfit_of(failure.error) for failure in failures):
        return outside
    result = _follow(READING, case, failures)
    if not (result or outside or failures):
        result = _follow([message.answer], case, report.quoted[:MAX_FAILURES])
    if settled := result or outside:
        return settled
    refusal = _follow([template.refusal], case, failures)
    if not _has_versions(case, failures):
        return refusal or Answer("needs-info", sentence("no-version"))
    if not failures:
        return _without_error(case)
    unknown = Answer("needs-info", sentence("too-little"))
    result = _follow(RUNNING, case, failures) or unknown
    if refusal and not result.is_settled:
        case.account.questions.clear()
        return refusal
    return result


def _follow(routes: Sequence[Route], case: Case, failures: list[Failure]) -> Answer | None:
    """Return the first answer that settles a failure, or else the first of any kind."""
    unsettled = None
    for failure in failures:
        result = next(filter(None, (route(case, failure) for route in routes)), None)
        if result and result.is_settled:
            return result
        unsettled = unsettled or result
    return unsettled


def _out_of_scope(report: Report) -> Answer | None:
    troubles = [(scope.machine_trouble(failure), failure) for failure in report.failures]
    told = scope.MEMORY if report.speaks_of_memory and not report.failures else None
    trouble, failure = next((entry for entry in troubles if entry[0]), (told, None))
    if trouble:
        fix = Fix(sentence("use-less-memory")) if trouble == scope.MEMORY else None
        return Answer("out-of-scope", trouble, failure=failure, fix=fix)
    if report.failures and all(scope.is_unrelated(one, report) for one in report.failures):
        return Answer("out-of-scope", sentence("unrelated"), failure=report.failures[0])
    return None


def _has_versions(case: Case, failures: list[Failure]) -> bool:
    if case.report.versions or case.client:
        return True
    projects = ["vllm", *(projects_in(failures[0])[:1] if failures else ())]
    return bool(failures) and any(case.releases.of(project).versions for project in projects)


def _without_error(case: Case) -> Answer:
    """Run the checks for a report without an error, and list what they find."""
    report = case.report
    has_model = report.architectures or report.models
    if "vllm" in report.versions and has_model and (releases := runs.releases(case)):
        if not (model := models.choose(case, None)).is_stand_in:
            group = engine.group_for(case, releases[0], model, None)
            return runs.unmatched(case, None, case.attempt(group), True, model.is_on_hub)
    return Answer("needs-info", sentence("no-error"))


def _ask_what_is_missing(case: Case, result: Answer) -> None:
    report, ask = case.report, case.account.ask
    result.failure = failure = result.failure or next(iter(report.failures), None)
    if not (report.versions.get("vllm") or case.account.packages.get("vllm")):
        ask(sentence("ask-versions"))
    if failure is None:
        ask(sentence("ask-what-happens"))
    else:
        is_whole = failure.within("vllm") or failure.starts_at_top
        if failure.error is None or not (is_whole or case.account.questions):
            ask(sentence("ask-traceback"))
    has_model = report.architectures or report.models or report.model_types
    if not has_model and result.verdict != "not-reproduced":
        ask(sentence("ask-model"))
    if not case.account.questions:
        ask(sentence("ask-input") if any(models.on_hub(case)) else sentence("ask-script"))


def save(case: Case, answer: Answer) -> tuple[Results, str]:
    """Write the matrix, the reply and `results.json`, and return the results and the reply."""
    text = reply.render(answer, case.account, case.report.is_chinese)
    case.output.triage = _as_json(case, answer)
    results = case.output.save()
    case.folder.write(MATRIX_FILE, matrix_text(*_groups_to_keep(case, answer)))
    case.folder.write(REPLY_FILE, text)
    return results, text


def _as_json(case: Case, answer: Answer) -> dict[str, Any]:
    failure, finding = answer.failure, answer.finding
    error = (failure and failure.error) or (finding and finding.error)
    return {
        "packages": case.account.packages,
        "verdict": answer.verdict,
        "cause": answer.cause.en,
        "layer": answer.layer,
        "error": str(error) if error else None,
        "finding": finding.id if finding else None,
        "affected": answer.affected,
        "fix": answer.fix and {**answer.fix.details, "summary": answer.fix.summary.en},
        "questions": [question.en for question in case.account.questions],
        **case.account.notes,
    }


def _groups_to_keep(case: Case, result: Answer) -> tuple[list[Group], str]:
    """Return the groups of the matrix to save, and a comment for its first line."""
    if result.groups:
        return result.groups, "The smallest matrix that shows the reported failure."
    if case.groups:
        return case.groups, "The set-up of the report, as far as it is known."
    named = case.report.architectures if result.is_settled else []
    release = case.account.packages.get("vllm", "") if result.is_settled else ""
    start = {
        "vllm": release if release in sources.published("vllm") else "latest",
        "models": [f"arch:{next(filter(models.exists, named), 'LlamaForCausalLM')}"],
    }
    return [start], "The report gave nothing to run. This is a starting point."
