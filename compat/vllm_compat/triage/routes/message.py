"""A message that vLLM or transformers gives on purpose: where it stands, and under which condition."""

import re
from collections.abc import Iterator

from packaging.version import Version

from vllm_compat.inputs.history import History
from .. import message_origins, remedies, source_search
from ..answer import Answer, Fix
from ..case import Case
from ..error_messages import gist, misfit_of
from ..message_origins import Origin
from ..reading.plain_errors import LOG, QUOTE, USAGE
from ..reading.tracebacks import Failure
from ..sentences import Text, release_ranges, sentence, title
from . import engine

UNSUPPORTED = re.compile(r"(?i)\b(?:not (?:yet |currently )?|un)support")
PROJECTS = ("vllm", "transformers")


def answer(case: Case, failure: Failure) -> Answer | None:
    """Return None where the source shows no change to make, and keep what it shows in the account."""
    error = failure.error
    if error is None or failure.form == USAGE or misfit_of(error) or failure.is_raised_by_reporter:
        return None
    # Both projects may have had these words, so the one whose release is stated goes first.
    projects = sorted(_projects(failure), key=lambda project: not case.releases.known(project))
    found = filter(None, (_find(case, project, failure) for project in projects))
    if not error.message or not (origin := next(found, None)):
        return None
    project, having = origin.project, message_origins.history_of(origin, error.message)
    origin, reported = _dated(case, origin, having)
    cause = _cause(origin, having, reported, error.message)
    releases = [reported] if reported else list(having.found)
    ways = remedies.for_origin(origin, releases, case.releases.known("vllm"))
    # A release that says what it does not support has named the cause, even without a way out.
    conditions, words = " ".join(origin.statement.conditions), " ".join(origin.statement.pieces)
    is_plain = conditions and (UNSUPPORTED.search(words) or "capability" in conditions)
    if not (ways or is_plain):
        if conditions:
            case.account.known += [cause, *_later_changes(origin, having)]
        case.traced.append(failure)
        return None
    cause = sum((way.cause for way in ways), cause)
    fix = Fix(sum((way.summary for way in ways), Text())) if ways else None
    result = Answer("explained", cause, project, failure, fix)
    result.affected = f"{title(project)} {having.ranges}"
    result.evidence = f"The message stands at {origin.place} in {title(project)} {origin.release}."
    result.remarks = [change.en for change in _later_changes(origin, having)]
    case.explained(result, "load.crash", (origin.statement.pieces, origin.values), "unsupported")
    return engine.confirmed(case, failure, result)


def _projects(failure: Failure) -> list[str]:
    """Return the projects that may have raised it."""
    package = failure.raiser and failure.raiser.package
    return [project for project in PROJECTS if package in (project, None, "python")]


def _find(case: Case, project: str, failure: Failure) -> Origin | None:
    known, samples = case.releases.known(project), source_search.samples(project)
    likely = [known] if known else list(case.releases.of(project).versions[:1])
    if failure.form in (LOG, QUOTE):  # It may be anybody's words, so it is not worth a long search.
        found = message_origins.find(project, likely or samples[:1], failure)
        return found if found and found.words >= message_origins.LEAST_WHEN_CUT else None
    found = message_origins.find(project, likely, failure)
    # The other project is likelier to have it than another release than the stated one.
    if found or (known and not failure.within(project)):
        return found
    return message_origins.find(project, samples, failure)


def _dated(case: Case, origin: Origin, having: History[Origin]) -> tuple[Origin, str | None]:
    """Return the origin to go by, and the reported release if it is one that has the message."""
    reported = case.releases.known(origin.project)
    if reported in having.found:
        return origin, reported
    releases = release_ranges(origin.project, having.ranges)
    if reported:
        doubt = sentence("message-of-others", releases=releases, version=reported)
        case.account.ask(doubt + sentence("ask-same-environment"))
    case.releases.narrow(origin.project, list(having.found))
    case.account.note("inferred", f"The message is one of {releases.en}.")
    return max([*reversed(having.found.values()), origin], key=lambda other: other.words), None


def _cause(origin: Origin, having: History[Origin], reported: str | None, message: str) -> Text:
    who, statement = release_ranges(origin.project, reported or having.ranges), origin.statement
    if statement.is_warning:
        cause = sentence("warns", who=who, message=gist(message))
    else:
        cause = sentence("refuses", who=who, message=gist(message))
    return sum((sentence("condition", condition=c) for c in statement.conditions[-1:]), cause)


def _later_changes(origin: Origin, having: History[Origin]) -> Iterator[Text]:
    """Yield from which later release on the message has another condition, or is gone."""
    project, condition = title(origin.project), origin.statement.conditions[-1:]
    for release, later in having.found.items():
        new = later.statement.conditions[-1:]
        if Version(release) > Version(origin.release) and new and new != condition:
            yield sentence("condition-changes", project=project, first=release, condition=new[0])
            break
    if gone := having.gone_after(origin.release):
        yield sentence("message-is-gone", project=project, first=gone)
