"""A name or call that does not fit the release: the signature check, on the client or its line."""

from collections.abc import Iterator
from dataclasses import dataclass

from vllm_compat.checks.signature.confirm import confirm
from vllm_compat.core.errors import NoVerdict, UsageError
from vllm_compat.core.results import Finding
from vllm_compat.run.session import Judged
from vllm_compat.runtime.environments import building
from vllm_compat.runtime.environments.environment import Request
from .. import affected_releases, looking, matching, minimal_client, rebuilding, remedies, sources
from ..affected_releases import AffectedReleases, group_for, has_name
from ..answer import Answer, Fix
from ..callers import Caller, callers
from ..case import Case
from ..minimal_client import MinimalClient
from ..reading.misfits import Misfit, misfit_of
from ..reading.tracebacks import Failure
from ..sentences import Text, sentence

# Where the release is not known, and no failing line shows where to look.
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
    line = minimal_client.for_failure(failure, (reported or current[-1:])[0])
    of_line = AffectedReleases([], [])
    if line:
        of_line = affected_releases.of_minimal_client(case, failure, line, reported)
    releases = reported or of_line.failing[-1:] + of_line.failing[:1] or current[::-SAMPLE_STEP]
    for caller in callers(case, failure):
        # A whole client takes long to read, and without its frames it adds little to the line.
        if case.may_run or caller.has_frames or case.client or not of_line.failing:
            for match in _matches(case, failure, caller, releases):
                return _explained(case, failure, match, of_line, line)
    # Another library may have a class of the same name, so vLLM's must once have fitted.
    fitted = (has_name(v, misfit) for v in of_line.fitting[:1] + of_line.fitting[-1:])
    if line is None or not (line.is_exact or any(fitted)):
        return None
    if not set(releases) & set(of_line.failing):
        if line.needs_first_engine:  # The second sets it only in some modes.
            case.account.lead(sum(_of_first_engine(misfit), Text()))
            return None
        is_sure = (line.is_exact or of_line.failing) and has_name(releases[0], misfit)
        if not (is_sure and reported and set(reported) <= set(of_line.fitting)):
            return None
        cause = sentence("source-has-it", versions=", ".join(reported))
        if of_line.failing:
            cause += sentence("would-arise-on", releases=of_line.text)
        case.account.ask(sentence("ask-vllm-file"))
        return Answer("not-reproduced", cause, failure=failure)
    caller = Caller(case.folder.write_input("reported", ".py", line.source), is_minimal=True)
    case.account.note("inferred", f"The failing use of vLLM is restated in {caller.source}.")
    found = next(_matches(case, failure, caller, releases), None)
    return _explained(case, failure, found, of_line, line) if found else None


def _reported_releases(case: Case) -> list[str]:
    """Return the releases that the report states or shows, and none that were guessed by date.

    This kind of fault comes from packages of different times.
    """
    has_frames = any(failure.within("vllm") for failure in case.report.failures)
    if not ("vllm" in case.report.versions or has_frames):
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


def _explained(
    case: Case,
    failure: Failure,
    match: Match,
    of_line: AffectedReleases,
    line: MinimalClient | None,
) -> Answer:
    caller, judged, finding = match.caller, match.judged, match.finding
    release, misfit = judged.result.vllm, misfit_of(failure.error)
    assert misfit is not None
    cause = Text(finding.message, _restated(finding, misfit).zh)
    if not caller.is_minimal:
        place = f"{finding.file}:{finding.line}"
        cause += sentence("failing-line", place=place, client=caller.name)
    result = Answer("explained", cause, finding.layer, failure, finding=finding)
    result.groups = [group_for(caller.source, release)]
    result.evidence = f"The sources of {caller.name} and vLLM {release} were read."
    if finding.details.get("within_client"):
        result.cause += sentence("both-sides-in-client")
        result.affected = f"{caller.name}, with any vLLM"
        result.fix = Fix(sentence("mend-method"))
    else:
        reach = of_line
        if release not in of_line.failing:
            reach = affected_releases.of_client(case, caller, finding, judged)
        ways = affected_releases.ways_out(case, caller, misfit, finding, judged, reach)
        change = sum(ways, Text())
        if line and line.needs_first_engine:
            why, way = _of_first_engine(misfit)
            result.cause, change = result.cause + why, way + change
        result.affected, result.fix = reach.text.en, Fix(change)
    if caller.project and caller.version:
        case.releases.settle(caller.project, caller.version)
    if not _reported_releases(case):
        case.account.note("inferred", f"vLLM is one of the affected releases; {release} was read.")
        return result
    case.releases.settle("vllm", release)
    if case.may_run:
        _run(case, failure, match, result)
    return result


def _of_first_engine(misfit: Misfit) -> tuple[Text, Text]:
    last = remedies.with_both_engines().last_before(None)
    return sentence("of-first-engine", name=misfit.name), sentence("use-first-engine", last=last)


def _restated(finding: Finding, misfit: Misfit) -> Text:
    """Say from the finding's data what its message says, since a check writes only English."""
    details, name = finding.details, misfit.name
    *callers, callee = details.get("called", [misfit.owner])
    if misfit.kind == "keyword" and callers:
        text = sentence("no-argument-passed-on", callee=callee, name=name, caller=callers[0])
    elif misfit.kind == "keyword":
        text = sentence("no-argument", callee=callee, name=name)
    elif misfit.kind == "module" and (imported := details.get("imported")):
        text = sentence("no-module-to-import-from", module=misfit.owner, name=imported)
    elif misfit.kind == "module":
        text = sentence("no-module", module=misfit.owner)
    elif misfit.kind == "import":
        text = sentence("nothing-to-import", module=misfit.owner, name=name)
    elif misfit.kind in ("attribute", "field"):
        text = sentence("no-attribute", owner=misfit.owner, name=name)
    else:
        return Text(finding.message, finding.message)
    hints = {
        "moved": sentence("hint-moved", replacement=details.get("replacement")),
        "advised": sentence("hint-advised", replacement=details.get("replacement")),
        "similar": sentence("hint-similar", replacement=details.get("replacement")),
    }
    text += hints.get(details.get("hint", ""), Text())
    return text + sentence("see", place=details["written_at"]) if "written_at" in details else text


def _run(case: Case, failure: Failure, match: Match, result: Answer) -> None:
    """Run the client if we can drive it, or else the finding's reproduction, and update `result`."""
    caller, finding, release = match.caller, match.finding, match.judged.result.vllm
    try:
        parts = (
            rebuilding.of_model(case, failure, release, caller.source) if caller.is_runnable else []
        )
        if driven := looking.reproduce(case, [failure], parts[:1]):
            result.verdict, result.evidence = driven.verdict, driven.evidence
            result.groups += driven.groups
            result.fix = driven.fix or result.fix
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
        result.verdict, result.cause = "not-reproduced", sentence("line-works", release=release)
        result.layer = result.affected = result.fix = result.finding = None
    else:
        result.remarks.append(f"Its reproduction was {finding.details['confirmation']}.")
