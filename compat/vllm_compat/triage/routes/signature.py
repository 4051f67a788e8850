"""A name or call that does not fit the release: the signature check, on the client or a probe."""

from collections.abc import Iterator
from dataclasses import dataclass

from vllm_compat.checks.signature.confirm import confirm
from vllm_compat.core.errors import NoVerdict, UsageError
from vllm_compat.core.results import Finding
from vllm_compat.run.session import Judged
from vllm_compat.runtime.environments import building
from vllm_compat.runtime.environments.environment import Request
from .. import affected_releases, matching, probes, sources
from ..account import Answer, advice
from ..affected_releases import AffectedReleases, group_for
from ..callers import Caller, callers
from ..case import Case
from ..error_messages import misfit_of
from ..reading.tracebacks import Failure
from . import engine

# Where the release is not known, and no probe shows where to look.
SAMPLE_STEP = 8


@dataclass(frozen=True)
class Match:
    caller: Caller
    judged: Judged
    finding: Finding


def answer(case: Case, failure: Failure) -> Answer | None:
    misfit = misfit_of(failure.error)
    if misfit is None or misfit.is_about_builtin:
        return None
    if misfit.kind in ("import", "module") and not misfit.is_in_vllm:
        return None
    reported, current = _reported_releases(case), sources.current("vllm")
    probe = probes.for_failure(failure, (reported or current[-1:])[0])
    probed = (
        affected_releases.of_probe(case, failure, probe, reported)
        if probe
        else AffectedReleases([], [])
    )
    releases = reported or probed.failing[-1:] + probed.failing[:1] or current[::-SAMPLE_STEP]
    for caller in callers(case, failure):
        for match in _matches(case, failure, caller, releases):
            return _explained(case, failure, match, probed)
    # Another library may have a class of the same name, so vLLM's must once have fitted.
    fitted = (
        affected_releases.has_name(v, misfit) for v in probed.fitting[:1] + probed.fitting[-1:]
    )
    if probe is None or not (probe.is_exact or any(fitted)):
        return None
    if not set(releases) & set(probed.failing):
        is_sure = (probe.is_exact or probed.failing) and affected_releases.has_name(
            releases[0], misfit
        )
        return _not_in_this_release(case, failure, probed) if is_sure else None
    caller = Caller(case.folder.write_input("reported", ".py", probe.source), is_probe=True)
    case.account.note("inferred", f"The failing use of vLLM is restated in {caller.source}.")
    found = next(_matches(case, failure, caller, releases), None)
    return _explained(case, failure, found, probed) if found else None


def _reported_releases(case: Case) -> list[str]:
    """Dates are no guide here: this kind of fault comes from releases of different times."""
    if "vllm" not in case.report.versions and not any(
        f.within("vllm") for f in case.report.failures
    ):
        return []
    found = case.releases.of("vllm")
    return [] if found.basis == "dates" else list(found.versions)


def _matches(case: Case, failure: Failure, caller: Caller, releases: list[str]) -> Iterator[Match]:
    for release in dict.fromkeys(releases):
        for judged in case.attempt(group_for(caller.source, release)):
            alike = [f for f in judged.outcome.findings if matching.is_same_misfit(failure, f)]
            gaps = [(gap, f) for f in alike if (gap := matching.distance(failure, f)) is not None]
            if gaps:
                yield Match(caller, judged, min(gaps, key=lambda entry: entry[0])[1])
            # vLLM's call to an override has no frame in it.
            elif alike and (not caller.has_frames or alike[0].code == "signature.override"):
                yield Match(caller, judged, alike[0])


def _not_in_this_release(case: Case, failure: Failure, probed: AffectedReleases) -> Answer | None:
    reported = _reported_releases(case)
    if not reported or not set(reported) <= set(probed.fitting):
        return None
    cause = f"The source of vLLM {', '.join(reported)} has what the error says is missing."
    cause += f" The error would arise on {probed}." if probed.failing else ""
    case.account.ask(
        'What does `python -c "import vllm; print(vllm.__version__, vllm.__file__)"` print where '
        "it fails? Another copy, or a file or folder called vllm, may be imported instead."
    )
    return Answer("not-reproduced", cause, failure=failure)


def _explained(case: Case, failure: Failure, match: Match, probed: AffectedReleases) -> Answer:
    caller, judged, finding = match.caller, match.judged, match.finding
    release, misfit = judged.result.vllm, misfit_of(failure.error)
    assert misfit is not None
    place = (
        "" if caller.is_probe else f" The line is {finding.file}:{finding.line} in {caller.name}."
    )
    result = Answer("explained", finding.message + place, finding.layer, failure, finding)
    result.groups = [group_for(caller.source, release)]
    result.evidence = f"The sources of {caller.name} and vLLM {release} were read."
    if finding.details.get("within_client"):
        result.cause += " Both sides are the client's own code, so changing vLLM will not mend it."
        result.affected = f"{caller.name}, with any vLLM"
        result.fix = advice("Make the method take what its caller passes.")
    else:
        is_probed = release in probed.failing
        reach = probed if is_probed else affected_releases.of_client(case, caller, finding, judged)
        result.affected = f"vLLM {reach}"
        result.fix = advice(
            " ".join(affected_releases.ways_out(case, caller, misfit, finding, judged, reach))
        )
    if caller.project and caller.version:
        case.releases.settle(caller.project, caller.version)
    if not _reported_releases(case):
        case.account.note("inferred", f"vLLM is one of the affected releases; {release} was read.")
        return result
    case.releases.settle("vllm", release)
    if case.may_run:
        _run(case, failure, match, result)
    return result


def _run(case: Case, failure: Failure, match: Match, result: Answer) -> None:
    """The client itself where we can drive it, and otherwise the finding's reproduction."""
    finding, release = match.finding, match.judged.result.vllm
    try:
        if match.caller.is_runnable and (
            runnable := engine.drive(case, failure, match.caller, release)
        ):
            result.verdict, result.evidence = runnable.verdict, runnable.evidence
            result.groups += runnable.groups
            result.fix = runnable.fix or result.fix
            return
        with building.use(Request(release), case.say, case.settings.device) as environment:
            holds = confirm(finding, match.judged.outcome, environment, case.settings.timeout)
    except (NoVerdict, UsageError) as stop:
        result.remarks.append(f"It could not be run here. {stop}")
        return
    if holds:
        result.verdict = "reproduced"
        result.evidence = (
            f"The failing use was tried on its own in vLLM {release}, and gave this error."
        )
    elif holds is False:
        result.verdict, result.cause = (
            "not-reproduced",
            f"That line works in the real vLLM {release}.",
        )
        result.layer = result.affected = result.fix = result.finding = None
    else:
        result.remarks.append(f"Its reproduction was {finding.details['confirmation']}.")
