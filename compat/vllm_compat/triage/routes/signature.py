"""A name or call that does not fit the release: the signature check, on the client or a probe."""

from __future__ import annotations

from collections.abc import Iterator

from packaging.version import Version

from ...confirm import confirm
from ...environments import store
from ...environments.environment import Request
from ...errors import NoVerdict, UsageError
from ...index.selection import as_ranges
from ...matrix.plan import READABLE_RELEASES
from ...results import Finding
from ...session import Judged
from .. import matching, probes, sources
from ..account import Answer, Group, advice
from ..callers import Caller, callers
from ..case import Case
from ..reading.tracebacks import Failure
from ..wording import misfit_of
from . import engine

Match = tuple[Judged, Finding]


def answer(case: Case, failure: Failure) -> Answer | None:
    misfit = misfit_of(failure.error)
    if misfit is None or misfit.is_about_builtin:
        return None
    if misfit.kind in ("import", "module") and not misfit.is_in_vllm:
        return None
    for caller in callers(case, failure):
        for match in _matches(case, failure, caller):
            return _explained(case, failure, caller, *match)
    return _by_probe(case, failure)


def _group(client: str, vllm: str | list[str]) -> Group:
    return {"vllm": vllm, "clients": client, "checks": "signature"}


def _reported_releases(case: Case) -> list[str]:
    """Dates are no guide here: this kind of fault comes from releases of different times."""
    found = case.releases.of("vllm")
    return [] if found.basis == "dates" else list(found.versions)


def _matches(case: Case, failure: Failure, caller: Caller) -> Iterator[Match]:
    releases = _reported_releases(case)
    cells = case.attempt(_group(caller.source, releases or READABLE_RELEASES))
    ordered = (
        sorted(cells, key=lambda j: releases.index(j.result.vllm)) if releases else cells[::-1]
    )
    for judged in ordered:
        alike = [f for f in judged.outcome.findings if matching.is_same_misfit(failure, f)]
        placed = [(gap, f) for f in alike if (gap := matching.distance(failure, f)) is not None]
        if placed:
            yield judged, min(placed, key=lambda entry: entry[0])[1]
        # vLLM's call to an override has no frame in it.
        elif alike and (not caller.has_frames or alike[0].code == "signature.override"):
            yield judged, alike[0]


def _by_probe(case: Case, failure: Failure) -> Answer | None:
    releases = _reported_releases(case)
    probe = probes.for_failure(failure, (releases or sources.current("vllm"))[-1])
    if probe is None:
        return None
    caller = Caller(case.folder.write_input("reported", ".py", probe.source), is_probe=True)
    match = next(_matches(case, failure, caller), None)
    everywhere = case.attempt(_group(caller.source, READABLE_RELEASES), keep=False)
    if match is None:
        return _not_in_this_release(case, failure, everywhere) if probe.is_exact else None
    # Another library may have a class of the same name, so vLLM's must once have fitted.
    if not probe.is_exact and not any(judged.result.status == "pass" for judged in everywhere):
        return None
    case.account.note("inferred", f"The failing use of vLLM is restated in {caller.source}.")
    return _explained(case, failure, caller, *match)


def _not_in_this_release(case: Case, failure: Failure, cells: list[Judged]) -> Answer | None:
    releases = _reported_releases(case)
    if not releases or any(j.result.status != "pass" for j in cells if j.result.vllm in releases):
        return None
    cause = f"The source of vLLM {', '.join(releases)} has what the error says is missing."
    failing = [
        judged.result.vllm
        for judged in cells
        if any(matching.is_same_misfit(failure, finding) for finding in judged.outcome.findings)
    ]
    if failing:
        cause += f" The error would arise on {as_ranges(failing, _versions(cells))}."
    case.account.ask(
        'What does `python -c "import vllm; print(vllm.__version__, vllm.__file__)"` print where '
        "it fails? Another copy, or a file or folder called vllm, may be imported instead."
    )
    return Answer("not-reproduced", cause, failure=failure)


def _versions(cells: list[Judged]) -> list[str]:
    return [judged.result.vllm for judged in cells]


def _explained(
    case: Case, failure: Failure, caller: Caller, judged: Judged, finding: Finding
) -> Answer:
    release = judged.result.vllm
    cells = case.attempt(_group(caller.source, READABLE_RELEASES), keep=False)
    failing = [j.result.vllm for j in cells if finding.id in j.result.findings] or [release]
    fitting = [j for j in cells if _fits(j, finding, judged)]
    place = "" if caller.is_probe else f" It is at {finding.file}:{finding.line} in {caller.name}."
    result = Answer("explained", finding.message + place, finding.layer, failure, finding)
    result.groups = [_group(caller.source, release)]
    result.evidence = f"The sources of {caller.name} and vLLM {release} were read."
    if not fitting and _needs_no_vllm(judged, finding):
        result.affected = "every vLLM release, since both sides of the call are the client's"
        result.fix = advice(
            "Make the method take what its caller passes. Changing vLLM will not mend it."
        )
    else:
        result.affected = f"vLLM {as_ranges(failing, _versions(cells))}"
        result.fix = advice(" ".join(_changes(case, caller, finding, judged, fitting)))
    if caller.project and caller.version:
        case.releases.settle(caller.project, caller.version)
    if not _reported_releases(case):
        case.account.packages.pop("vllm", None)
        case.account.note("inferred", f"vLLM is one of {as_ranges(failing, _versions(cells))}.")
        return result
    case.releases.settle("vllm", release)
    if case.may_run:
        _run(case, failure, caller, judged, result)
    return result


def _needs_no_vllm(judged: Judged, finding: Finding) -> bool:
    return "# dependencies = []" in judged.outcome.files.get(finding.repro or "", "")


def _fits(cell: Judged, finding: Finding, reported: Judged) -> bool:
    """The line is fine there, and not merely beyond an import that fails."""
    return cell.result.status in ("pass", "fail") and not any(
        other.file == finding.file
        and (
            other.line == finding.line
            or (other.code == "signature.import" and other.id not in reported.result.findings)
        )
        and (other.id == finding.id or other.id not in reported.result.findings)
        for other in cell.outcome.findings
    )


def _changes(
    case: Case, caller: Caller, finding: Finding, reported: Judged, fitting: list[Judged]
) -> Iterator[str]:
    release = Version(reported.result.vllm)
    verb = "takes" if finding.code == "signature.call" else "has"
    is_removal = finding.code != "signature.override" and "requires" not in finding.message
    what = f"{verb} `{finding.name}`" if is_removal else "fits this line"
    before = [j for j in fitting if Version(j.result.vllm) < release][-1:]
    after = [j for j in fitting if Version(j.result.vllm) > release][:1]
    for which, nearest in (("last", before), ("next", after)):
        for judged in nearest:
            but = "" if judged.result.status == "pass" else ", but other lines do not fit it"
            yield f"vLLM {judged.result.vllm} is the {which} release that {what}{but}."
    if newer := _newer_client(case, caller, reported.result.vllm):
        yield f"{caller.project} {newer} fits vLLM {release}."
    if replacement := finding.details.get("replacement"):
        yield f"To stay on {release}, change the line; see `{replacement}`."
    else:
        yield f"To stay on {release}, change the line."


def _newer_client(case: Case, caller: Caller, release: str) -> str | None:
    """The client's first release after this vLLM came out, or else its newest."""
    if not (caller.project and caller.version):
        return None
    published, since = (
        sources.published(caller.project),
        sources.published("vllm")[release].uploaded,
    )
    later = [v for v in sources.current(caller.project) if Version(v) > Version(caller.version)]
    aware = [v for v in later if since and (date := published[v].uploaded) and date > since]
    for version in dict.fromkeys(aware[:1] + later[-1:]):
        cells = case.attempt(_group(f"{caller.project}=={version}", release), keep=False)
        if cells[0].result.status == "pass":
            return version
    return None


def _run(case: Case, failure: Failure, caller: Caller, judged: Judged, result: Answer) -> None:
    """The client itself where we can drive it, and otherwise the finding's reproduction."""
    finding, release = result.finding, judged.result.vllm
    assert finding is not None
    try:
        if caller.can_be_driven and (live := engine.drive(case, failure, caller, release)):
            result.verdict, result.evidence, result.groups = (
                live.verdict,
                live.evidence,
                live.groups,
            )
            return
        with store.use(Request(release), case.say) as environment:
            confirm(finding, judged.outcome, environment, case.settings.timeout)
    except (NoVerdict, UsageError) as stop:
        result.remarks.append(f"It could not be run here. {stop}")
        return
    outcome = finding.details["confirmation"]
    if outcome.startswith("confirmed"):
        result.verdict = "reproduced"
        result.evidence = (
            f"The failing line was tried on its own in vLLM {release}, and gave this error."
        )
    elif outcome.startswith("refuted"):
        result.verdict, result.layer, result.affected, result.fix = (
            "not-reproduced",
            None,
            None,
            None,
        )
        result.cause, result.finding = f"The failing line works in the real vLLM {release}.", None
    else:
        result.remarks.append(f"Its reproduction was {outcome}.")
