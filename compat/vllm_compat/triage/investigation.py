"""Take a report to one answer: read the sources, rebuild its set-up, and look at what that gives."""

from typing import Any

from vllm_compat.core.errors import NoVerdict, UsageError
from vllm_compat.core.results import Results
from . import looking, questions, rebuilding, reply, scope
from .answer import Answer, Fix
from .case import Case
from .causes import (
    failing_line,
    flags,
    message,
    missing_name,
    of_set_up,
    request_fields,
    signature,
    tensors,
    unknown_model,
    within_client,
)
from .folder import MATRIX_FILE, REPLY_FILE, matrix_text
from .reading.misfits import misfit_of
from .reading.report import Report
from .reading.tracebacks import Failure
from .rebuilding import Part
from .sentences import sentence

# The first that accounts for an error ends the search.
CAUSES = (
    flags.answer,
    request_fields.answer,
    signature.answer,
    within_client.answer,
    unknown_model.answer,
    unknown_model.behind,
    missing_name.answer,
    tensors.answer,
    failing_line.of_variable,
    message.answer,
    failing_line.answer,
)
OF_A_QUOTATION = (unknown_model.answer, tensors.answer, message.answer)
# Where a log has many errors, the later ones follow from the first.
MAX_FAILURES = 3
START = {"vllm": "latest", "models": ["arch:LlamaForCausalLM"]}


def investigate(case: Case) -> Answer:
    """Return the report's answer. Where it is not settled, the account has the questions."""
    report = case.report
    case.account.packages.update({name: found[0] for name, found in report.versions.items()})
    if stated := ", ".join(f"{name} {found[0]}" for name, found in report.versions.items()):
        case.account.note("read", f"Versions: {stated}.")
    failures, outside = _in_scope(report)
    if outside and not (failures or outside.cause == scope.MEMORY):
        return outside
    result = None
    try:
        result = _from_sources(case, failures)
        if not result or (result.is_settled and not result.groups):
            result = _from_set_up(case, failures, result, outside)
        if not result.fix and result.verdict != "out-of-scope":
            result.failure = result.failure or next(iter(failures), None)
            for question in questions.for_report(case, result.failure):
                case.account.ask(question)
    except (NoVerdict, UsageError) as stop:
        if not (result := result or outside):
            result, case.trouble = Answer("needs-info", sentence("stopped", reason=stop)), stop
    del case.account.questions[reply.MAX_QUESTIONS :]
    return result


def _in_scope(report: Report) -> tuple[list[Failure], Answer | None]:
    """Return the failures to follow up, and the answer that stands if they show nothing."""
    troubles = [(scope.machine_trouble(failure), failure) for failure in report.failures]
    ours = [one for trouble, one in troubles if not (trouble or scope.is_unrelated(one, report))]
    told = scope.MEMORY if "memory" in report.symptoms and not report.failures else None
    trouble, failure = next((entry for entry in troubles if entry[0]), (told, None))
    if not trouble and report.failures and not ours:
        return [], Answer("out-of-scope", sentence("unrelated"), failure=report.failures[0])
    if not trouble:
        return ours[:MAX_FAILURES], None
    # After the machine has failed, other errors follow. Only a misfit stands by itself.
    ours = [one for one in ours if misfit_of(one.error)]
    ours += [failure] if failure and trouble == scope.MEMORY else []
    fix = Fix(sentence("use-less-memory")) if trouble == scope.MEMORY else None
    return ours[:MAX_FAILURES], Answer("out-of-scope", trouble, failure=failure, fix=fix)


def _from_sources(case: Case, failures: list[Failure]) -> Answer | None:
    """Return the first answer that settles an error, or else the first of any kind."""
    report, unsettled = case.report, None
    known = " ".join(str(failure.error) for failure in failures)
    quoted = [one for one in report.quoted if str(one.error)[:40] not in known]
    for failure in [*failures, *quoted]:
        causes = OF_A_QUOTATION if failure in quoted else CAUSES
        result = next(filter(None, (cause(case, failure) for cause in causes)), None)
        if result and result.is_settled:
            return result
        unsettled = unsettled or result
    if failures:
        return unsettled
    return of_set_up.answer(case) or unknown_model.behind(case, None)


def _from_set_up(
    case: Case, failures: list[Failure], read: Answer | None, outside: Answer | None
) -> Answer:
    """Rebuild the set-up and run it, to find the cause or to confirm the one that was `read`."""
    failure = read.failure if read else next(iter(failures), None)
    parts = rebuilding.parts(case, failure)
    case.groups = [part.group for part in parts]
    if read or outside:
        parts = [part for part in parts if _could_confirm(case, failure, read, part)]
    wanted = [failure] if read and failure else failures
    ran = looking.reproduce(case, wanted, parts) if wanted else looking.select(case, parts)
    if read and ran:
        _confirm(read, ran)
    if parts and not (case.may_run or read):
        outside = None  # The rehearsal may yet tell.
    return read or ran or outside or looking.unmatched(case, failure, parts)


def _could_confirm(case: Case, failure: Failure | None, read: Answer | None, part: Part) -> bool:
    """Return whether a run would add to an answer. That of a model which we made up would not."""
    (check, *_), finding = part.group["checks"], read and read.finding
    if read and not (finding and case.releases.runnable("vllm")):
        return False
    if scope.lacks_memory(case.report, failure):
        return part.is_theirs and "gpus" in part.group and "clients" not in part.group
    if finding and finding.code.startswith(("serve.", "request.")):
        return str(check).startswith(finding.code.partition(".")[0])
    return bool(failure) and check != "serve" and (part.is_theirs or "adapters" in part.group)


def _confirm(read: Answer, ran: Answer) -> None:
    """Add to the answer from the sources what a run showed of the same failure."""
    read.verdict, read.evidence, read.groups = ran.verdict, ran.evidence, ran.groups
    read.finding = ran.finding or read.finding
    if read.fix and ran.fix and ran.fix.details["verified"]:
        read.advice, read.fix = read.fix.summary, ran.fix
    elif read.fix and ran.fix and "request" in ran.fix.details:
        read.fix.details["request"] = ran.fix.details["request"]
    read.fix = read.fix or ran.fix


def save(case: Case, answer: Answer) -> tuple[Results, str]:
    """Write the matrix, the reply and `results.json`, and return the results and the reply."""
    text = reply.render(answer, case.account, case.report.is_chinese)
    case.output.triage = _as_json(case, answer)
    results = case.output.save()
    remark = "The set-up of the report, as far as it is known."
    if answer.groups:
        remark = "The smallest matrix that shows the reported failure."
    case.folder.write(MATRIX_FILE, matrix_text(answer.groups or case.groups or [START], remark))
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
        "leads": [lead.en for lead in case.account.leads[: reply.MAX_LEADS]],
        "questions": [question.en for question in case.account.questions],
        **case.account.notes,
    }
