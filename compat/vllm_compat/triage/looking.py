"""Run the parts of a rebuilt set-up, and pick the finding that the report is about."""

from collections.abc import Iterator

from packaging.version import Version

from vllm_compat.core.errors import UsageError
from vllm_compat.core.results import SEVERITIES, Finding
from vllm_compat.inputs.server_options import as_flag
from vllm_compat.run.session import Judged
from . import matching, scope, templates
from .answer import Answer, Fix
from .case import Case
from .reading.misfits import gist
from .reading.refusals import refused_in
from .reading.symptoms import shows_as
from .reading.tracebacks import Error, Failure
from .rebuilding import Part
from .sentences import Text, listed, sentence

OF_A_CONVERSATION = ("template.lost", "template.garbled", "template.crash", "template.refused")


def _run(case: Case, parts: list[Part]) -> Iterator[tuple[Part, list[Judged]]]:
    for part in parts if case.may_run else ():
        try:
            cells = case.attempt(part.group) if part.is_telling else []
        except UsageError as error:  # A value that was misread costs only its own part.
            case.account.note("assumed", f"A part of the set-up was left out. {error}")
            cells = []
        if cells:
            yield part, cells


def _findings(cells: list[Judged]) -> list[tuple[Judged, Finding]]:
    # A plain engine may show the same crash as a warning; the client's cell says whose it is.
    pairs = ((judged, finding) for judged in cells for finding in judged.outcome.findings)
    return sorted(pairs, key=lambda p: (SEVERITIES.index(p[1].severity), bool(p[0].result.client)))


def reproduce(case: Case, failures: list[Failure], parts: list[Part]) -> Answer | None:
    """Return the answer of the first part that ends in one of the failures."""
    for part, cells in _run(case, parts):
        for failure in failures:
            for judged, finding in _findings(cells):
                if _is_same(failure, finding):
                    return _reproduced(case, failure, part, judged, finding)
                if _is_too_large(case, failure, part, finding):
                    return _answer(case, "explained", failure, part, judged, finding)
            if refusal := _refused(case, failure, part, cells):
                return refusal
    return None


def select(case: Case, parts: list[Part]) -> Answer | None:
    """Return the finding that shows as the report's symptom. One of a stand-in's is only a lead."""
    report = case.report
    for part, cells in _run(case, parts):
        fitting = [pair for pair in _findings(cells) if shows_as(pair[1].code, report.symptoms)]
        for judged, finding in sorted(fitting, key=lambda pair: not report.speaks_of(pair[1].name)):
            if _is_the_cause(case, part, finding):
                return _answer(case, "explained", None, part, judged, finding)
            if finding.severity != "note":
                case.account.lead(_as_lead(judged, finding))
    return None


def _is_the_cause(case: Case, part: Part, finding: Finding) -> bool:
    """Return whether a finding that fits the symptom is shown to be the reporter's too."""
    report = case.report
    # A fault of the release says nothing of a report that names none.
    if not (case.releases.known("vllm") or finding.layer in ("checkpoint", "template")):
        return False
    if _is_too_large(case, None, part, finding):
        return True
    if finding.severity != "error":
        return finding.severity == "warning" and part.is_theirs and report.speaks_of(finding.name)
    if finding.code in OF_A_CONVERSATION:  # Ours may not be theirs, but any call is lost alike.
        return part.is_theirs and (part.is_faithful or "tool-calls" in report.symptoms)
    # A miniature of the very architecture computes as the model does.
    computes_alike = part.is_faithful and finding.code.endswith("wrong-result")
    return part.is_theirs or computes_alike or report.speaks_of(finding.name)


def _is_same(failure: Failure, finding: Finding) -> bool:
    if finding.code == "serve.flag":
        return finding.severity == "error" and finding.name in refused_in(failure)
    if finding.code == "request.refused":
        return bool(failure.error and matching.is_quoted(failure.error, finding.message))
    # Every crash of a template has the same outer frames, so one on an odd conversation says
    # nothing about a traceback without its end.
    is_vague = failure.error is None and finding.code.startswith("template.")
    return matching.is_same_crash(failure, finding) and not (
        is_vague and finding.severity != "error"
    )


def _is_too_large(case: Case, failure: Failure | None, part: Part, finding: Finding) -> bool:
    is_short = finding.code == "gpu.memory" and scope.lacks_memory(case.report, failure)
    return is_short and part.is_theirs


def _said(finding: Finding) -> Text:
    """Return the finding's message, which is English, as a cause."""
    return Text(finding.message, sentence("check-found", message=finding.message).zh)


def _as_lead(judged: Judged, finding: Finding) -> Text:
    error = f" ({finding.error})" if finding.code.endswith("crash") else ""
    lead = sentence(
        "other-fault",
        row=judged.result.row,
        version=judged.result.vllm,
        message=finding.message + error,
    )
    return lead + fix.summary if (fix := Fix.of_check(finding.fix)) else lead


def _answer(
    case: Case,
    verdict: str,
    failure: Failure | None,
    part: Part,
    judged: Judged,
    finding: Finding | None,
) -> Answer:
    cell, result = judged.result, Answer(verdict, Text(), "vllm", failure, groups=[part.group])
    if finding:
        result.cause, result.layer, result.finding = _said(finding), finding.layer, finding
        result.fix = Fix.of_check(finding.fix)
    case.releases.settle("vllm", cell.vllm)
    alike = "the same error" if failure and failure.error else "the frames that the report has"
    shown = alike if verdict == "reproduced" else "this finding, which would show as reported"
    device = {"gpu": ", on a GPU,", "cpu": ", on the CPU,"}.get(cell.evidence, "")
    result.evidence = f"Checking {cell.row} on vLLM {cell.vllm}{device} gave {shown}."
    result.affected = f"vLLM {cell.vllm}; others were not run"
    return result


def _reproduced(
    case: Case, failure: Failure, part: Part, judged: Judged, finding: Finding
) -> Answer:
    result = _answer(case, "reproduced", failure, part, judged, finding)
    if finding.code.startswith("template."):
        templates.describe(case, part.group, finding, result)
    if (finding.code, finding.severity) == ("pooling.crash", "warning"):
        # The check only warns, since the request is one that vLLM should have turned down.
        result.layer = "client"
        result.cause += sentence("caller-must-stop")
    # Where the crash came from a wrong request, this is how to get right results from the model.
    others = (f for _, f in _findings(case.attempt(part.group)) if f.code == "pooling.wrong-result")
    result.fix = result.fix or Fix.of_check(next((f.fix for f in others if f.fix), None))
    return result


def _refused(case: Case, failure: Failure, part: Part, cells: list[Judged]) -> Answer | None:
    """Return the answer if a cell is `unsupported`, which has no finding, with the reported error."""
    if not (failure.error and matching.is_telling(failure.error)):
        return None
    for judged in (judged for judged in cells if judged.result.status == "unsupported"):
        if matching.is_same_error(failure.error, Error.from_line(judged.result.reason)):
            result = _answer(case, "reproduced", failure, part, judged, None)
            who = f"vLLM {judged.result.vllm}"
            result.cause = sentence("refuses", who=who, message=gist(failure.error.message))
            if (fix := judged.result.details.get("fix") or {}).get("verified"):
                flags = "`, `".join(map(as_flag, fix["left_out"]))
                result.fix = Fix(sentence("leave-out", flag=flags), {"verified": True})
            return result
    return None


def unmatched(case: Case, failure: Failure | None, parts: list[Part]) -> Answer:
    """Answer where no part showed the failure: `not-reproduced` only if the set-up was theirs."""
    ran = list(_run(case, parts))
    cells = [judged for _, some in ran for judged in some]
    stopped = [judged for judged in cells if not judged.result.has_verdict]
    versions = ", ".join(dict.fromkeys(judged.result.vllm for judged in cells))
    ours = [Error.from_line(finding.error) for _, finding in _findings(cells) if finding.error]
    is_faithful = (
        parts and parts[0].is_faithful and case.releases.known("vllm") and not case.left_out
    )
    verdict = "needs-info"
    if not case.may_run and any(part.is_telling for part in parts):
        cause = sentence("not-run")
    elif failure and templates.is_about_template(failure) and not cells:
        cause = sentence("template-missing")
    elif not cells:
        cause = sentence("too-little")
    elif failure is None:
        cause = sentence("no-finding-fits", versions=versions)
    elif any(failure.error and matching.is_same_error(failure.error, error) for error in ours):
        cause = sentence("other-frames", versions=versions)
    elif stopped:
        cause = sentence("not-rebuilt")
    elif is_faithful and ran[0][0] == parts[0]:
        verdict, cause = "not-reproduced", sentence("did-not-occur", versions=versions)
    else:
        cause = sentence("did-not-occur-on-a-guess", versions=versions)
    result = Answer(verdict, cause, failure=failure, remarks=_other_torch(case, cells))
    # The faults of a model that we made up are nobody's concern.
    theirs = [judged for part, some in ran if part.is_theirs for judged in some]
    result.remarks += dict.fromkeys(
        f"{j.result.row}: {j.result.reason}" for j in stopped if j in theirs
    )
    case.account.lead(
        *(_as_lead(*pair) for pair in _findings(theirs) if pair[1].severity == "error")
    )
    if cells and failure and case.left_out:
        case.account.ask(sentence("ask-without", parts=listed(case.left_out)))
    return result


def _other_torch(case: Case, cells: list[Judged]) -> list[str]:
    """Return a remark if the report's torch differs. Each release is compiled against its own."""
    stated = case.report.versions.get("torch", [])[:1]
    used = [j.environment["packages"].get("torch") for j in cells if j.environment][:1]
    return [
        f"The report has torch {theirs}, where this vLLM release installs {ours}."
        for theirs, ours in zip(stated, filter(None, used), strict=False)
        if Version(theirs).release != Version(ours).release
    ]
