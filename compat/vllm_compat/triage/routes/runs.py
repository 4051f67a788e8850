"""What the routes that start vLLM have in common."""

from packaging.version import Version

from vllm_compat.core.results import Finding
from vllm_compat.run.session import Judged
from ..answer import Answer, Fix, Group
from ..case import Case
from ..matching import is_same_crash, is_same_error
from ..reading.tracebacks import Error, Failure
from ..sentences import Text, listed, sentence

# Each release is gigabytes.
MAX_RELEASES = 2
MAX_OTHER_FINDINGS = 3


def releases(case: Case) -> list[str]:
    found = case.releases.of("vllm")
    return list(found.versions[: 1 if found.basis == "dates" else MAX_RELEASES])


def environment(case: Case, release: str) -> Group:
    if "transformers" in case.report.versions:
        for version in case.releases.of("transformers").versions[:1]:
            return {"vllm": release, "transformers": version}
    case.account.note("assumed", "transformers is the one that was current for that vLLM release.")
    return {"vllm": release}


def same_crashes(failure: Failure, cells: list[Judged]) -> list[tuple[Judged, Finding]]:
    return [
        (judged, finding)
        for judged in cells
        for finding in judged.outcome.findings
        if is_same_crash(failure, finding)
    ]


def cause_of(finding: Finding) -> Text:
    """Return the finding's message, which is English, as an answer's cause."""
    return Text(finding.message, sentence("same-failure", message=finding.message).zh)


def of_finding(
    case: Case, failure: Failure, group: Group, judged: Judged, finding: Finding
) -> Answer:
    fix = Fix.of_check(finding.fix)
    result = Answer("reproduced", cause_of(finding), finding.layer, failure, fix, finding)
    return with_evidence(case, group, judged, result)


def with_evidence(case: Case, group: Group, judged: Judged, result: Answer) -> Answer:
    """Add to the answer the cell in which its failure was reproduced."""
    cell = judged.result
    case.releases.settle("vllm", cell.vllm)
    device = "a GPU" if cell.evidence == "gpu" else "the CPU"
    has_error = result.failure and result.failure.error
    alike = "the same error" if has_error else "the frames that the report has"
    result.evidence = f"Running {cell.row} on vLLM {cell.vllm}, on {device}, gave {alike}."
    result.affected = f"vLLM {cell.vllm} with transformers {cell.transformers}; others were not run"
    result.groups = [group]
    return result


def _has_its_error(failure: Failure, cells: list[Judged]) -> bool:
    ours = (Error.from_line(f.error) for j in cells for f in j.outcome.findings if f.error)
    return any(failure.error and is_same_error(failure.error, error) for error in ours)


def _other_torch(case: Case, cells: list[Judged]) -> list[str]:
    """Return a remark if the report's torch differs. Each release is compiled against its own."""
    stated = case.report.versions.get("torch", [])[:1]
    used = [j.environment["packages"].get("torch") for j in cells if j.environment][:1]
    return [
        f"The report has torch {theirs}, where this vLLM release installs {ours}."
        for theirs, ours in zip(stated, filter(None, used), strict=False)
        if Version(theirs).release != Version(ours).release
    ]


def unmatched(
    case: Case,
    failure: Failure | None,
    cells: list[Judged],
    is_faithful: bool,
    is_theirs: bool = True,
) -> Answer:
    """Answer for a run that did not show the failure: `not-reproduced` only if the set-up was theirs.

    Without `is_theirs`, the model is one that we made up, and its own faults are nobody's concern.
    """
    if not case.may_run:
        return Answer("needs-info", sentence("not-run"), failure=failure)
    stopped = [j.result for j in cells if j.result.status in ("untested", "error", "unsupported")]
    is_guess = case.releases.of("vllm").basis == "dates"
    versions = ", ".join(dict.fromkeys(judged.result.vllm for judged in cells))
    verdict = "needs-info"
    if failure is None:
        cause = sentence("no-error")
    elif _has_its_error(failure, cells):
        cause = sentence("other-frames", versions=versions)
    elif stopped or not cells:
        cause = sentence("not-rebuilt")
    elif is_faithful and not (is_guess or case.left_out):
        verdict, cause = "not-reproduced", sentence("did-not-occur", versions=versions)
    else:
        cause = sentence("did-not-occur-on-a-guess", versions=versions)
    result = Answer(verdict, cause, failure=failure, remarks=_other_torch(case, cells))
    cells, stopped = (cells, stopped) if is_theirs else ([], [])
    result.remarks += dict.fromkeys(f"{cell.row}: {cell.reason}" for cell in stopped)
    errors = {f.id: f for j in cells for f in j.outcome.findings if f.severity == "error"}
    for finding in list(errors.values())[:MAX_OTHER_FINDINGS]:
        error = f" ({finding.error})" if finding.code.endswith("crash") else ""
        found = finding.fix or {}
        fix = f" Verified fix: {found['summary']}" if found.get("verified") else ""
        result.remarks.append(f"This set-up does have a fault. {finding.message}{error}{fix}")
    if case.left_out:
        case.account.ask(sentence("ask-without", parts=listed(case.left_out)))
    return result
