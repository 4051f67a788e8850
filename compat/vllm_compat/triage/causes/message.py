"""A message that vLLM or transformers gives on purpose: where it stands, and under which condition."""

import re
from collections.abc import Iterator

from packaging.version import Version

from vllm_compat.inputs.history import History
from .. import conditions, message_origins, remedies, scope, source_search
from ..answer import Answer, Fix
from ..case import Case
from ..message_advice import POINTS_ELSEWHERE
from ..message_origins import Origin
from ..reading.misfits import gist, misfit_within
from ..reading.names import CLIENTS
from ..reading.plain_errors import HTTP, LOG, QUOTE, USAGE
from ..reading.tracebacks import Error, Failure
from ..sentences import Text, release_ranges, sentence, title

ABOUT_TURNS = re.compile(r"(?i)\broles?\b|\b(?:system|user|assistant) (?:message|turn)")
# In prose, only a rule about them is a template's refusal.
RULE_OF_TURNS = re.compile(
    r"[A-Z][a-z ]{0,30}(?:roles?|message) (?:must|(?:is |are )?not supported)[^\"]*"
)
LACKING = re.compile(r"(?i)\b(?:cannot|could not) (?:find|locate)\b")
MAX_CONDITION = 160
PROJECTS = ("vllm", "transformers")


def answer(case: Case, failure: Failure) -> Answer | None:
    """Return None where the source does not show the cause, and keep what it shows as leads."""
    error = failure.error
    if not (error and error.message) or failure.form == USAGE or misfit_within(str(error)):
        return None
    if error.short_type == "AttributeError" and " has no attribute" in error.message:
        return None  # Python's own words, cut short.
    if not (origin := next(filter(None, _origins(case, failure)), None)):
        return _of_template(failure, error)
    having = message_origins.history_of(origin, error.message)
    origin, reported, doubt = _dated(case, origin, having)
    statement, cause = origin.statement, _cause(origin, having, reported, error.message)
    ways = remedies.for_origin(case, origin, having, reported)
    cause, change = sum((w.cause for w in ways), cause), sum((w.summary for w in ways), Text())
    if scope.machine_trouble(failure) == scope.MEMORY:
        change += sentence("use-less-memory")
    numbers = {code: int(text) for code, text in origin.values.items() if text.isdecimal()}
    if any(conditions.holds(one, numbers) is False for one in statement.conditions):
        doubt = sentence("values-do-not-meet")
    if doubt:
        case.account.lead(cause + doubt)
        case.account.ask(sentence("ask-same-environment"))
        return None
    # A program goes on after a warning, so it is the cause only if it is what the report is about.
    if statement.is_warning and error.message[:30] not in case.report.title:
        case.account.lead(*[cause + change] * bool(change))
        return None
    later = [] if change else list(_later_changes(origin, having))
    if not (change or _speaks_for_itself(origin)):
        case.account.lead(*[cause, *later] * bool(statement.conditions))
        return None
    case.account.lead(*later)
    result = Answer(
        "explained",
        cause,
        origin.project if origin.project in PROJECTS else "client",
        failure,
        Fix(change) if change else None,
    )
    result.affected = f"{title(origin.project)} {having.ranges}"
    result.evidence = (
        f"The message stands at {origin.place} in {title(origin.project)} {origin.release}."
    )
    return case.explained(result, "load.crash", (statement.pieces, origin.values), "unsupported")


def _speaks_for_itself(origin: Origin) -> bool:
    """Return whether the message shows what meets its condition, and is not just a fault's effect."""
    words, guards = " ".join(origin.statement.pieces), origin.statement.conditions
    if not guards or POINTS_ELSEWHERE.search(words):
        return False
    shown = [
        *origin.values,
        *(key for key in re.findall(r"'(\w{4,})'", guards[-1]) if key in words),
    ]
    is_shown = any(re.search(rf"(?<![\w.]){re.escape(one)}\b(?!\.)", guards[-1]) for one in shown)
    # A list that is merely not empty tells nothing of why.
    is_tested = is_shown and not guards[-1].isidentifier()
    is_plain = remedies.UNSUPPORTED.search(words) or LACKING.search(words)
    return bool(is_tested or is_plain or "capability" in " ".join(guards))


def _of_template(failure: Failure, error: Error) -> Answer | None:
    """Explain a template's `raise_exception`, which shows as a plain TemplateError or as a 400."""
    message = error.message
    is_answer = failure.form == HTTP and ABOUT_TURNS.search(message) and "'loc'" not in message
    if rule := RULE_OF_TURNS.search(message):
        message = rule[0]
    elif not (error.short_type == "TemplateError" or is_answer):
        return None
    once = re.sub(r"^(.{20,200}) \1.*", r"\1", message)  # vLLM's answer has it twice.
    cause = sentence("template-refuses", message=once.partition("...")[0][:200].rstrip("."))
    result = Answer("explained", cause, "template", failure, Fix(sentence("change-messages")))
    result.evidence = "No release of vLLM or transformers that was read has this message."
    return result


def _origins(case: Case, failure: Failure) -> Iterator[Origin | None]:
    """Look in the likeliest release of each project that may have raised it, and then in others."""
    frames = failure.frames or [frame for one in case.report.failures[:1] for frame in one.frames]
    package = frames[-1].package if frames else None
    # Both libraries may have had these words, so the one that raised or is stated goes first.
    projects = sorted(PROJECTS, key=lambda one: (one != package, not case.releases.known(one)))
    if failure.raiser and package in CLIENTS:
        client = CLIENTS[package]
        yield message_origins.find(client, list(case.releases.of(client).versions), failure)
    # These may be anybody's words, so they are not worth a long search, and more must agree.
    is_loose = failure.form in (LOG, QUOTE) or (
        failure.raiser and package not in (*PROJECTS, "python")
    )
    least = message_origins.LEAST_WHEN_CUT if is_loose else 0
    for project in projects:
        known, samples = case.releases.known(project), source_search.samples(project)
        likely = [known] if known else [*case.releases.of(project).versions[:1], *samples]
        found = message_origins.find(project, likely[: 4 if is_loose else None], failure)
        yield found if found and found.words >= least else None
    for project in filter(case.releases.known, () if is_loose else projects):
        yield message_origins.find(project, source_search.samples(project), failure)


def _dated(case: Case, origin: Origin, having: History[Origin]) -> tuple[Origin, str | None, Text]:
    """Return the origin to go by, the reported release if it has the message, and any doubt."""
    reported = case.releases.known(origin.project)
    if reported in having.found:
        return origin, reported, Text()
    releases, doubt = release_ranges(origin.project, having.ranges), Text()
    stated = case.releases.of(origin.project)
    if reported and stated.basis == "stated" and not having.found.keys() & stated.versions:
        doubt = sentence("message-of-others", releases=releases, version=reported)
    case.releases.narrow(origin.project, list(having.found))
    case.account.note("inferred", f"The message is one of {releases.en}.")
    best = max([*reversed(having.found.values()), origin], key=lambda other: other.words)
    return best, None, doubt


def _cause(origin: Origin, having: History[Origin], reported: str | None, message: str) -> Text:
    who, statement = release_ranges(origin.project, reported or having.ranges), origin.statement
    if statement.is_warning:
        cause = sentence("warns", who=who, message=gist(message[origin.start :]))
    else:
        cause = sentence("refuses", who=who, message=gist(message[origin.start :]))
    short = (one for one in statement.conditions[-1:] if len(one) <= MAX_CONDITION)
    return sum((sentence("condition", condition=one) for one in short), cause)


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
