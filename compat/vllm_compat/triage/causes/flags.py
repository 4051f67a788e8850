"""A command line that the server's parser refuses."""

import re

from vllm_compat.checks.serve.successors import PAIRS, pairs_as_json
from vllm_compat.core.errors import nearest
from vllm_compat.inputs import advice, server_options
from vllm_compat.inputs.history import releases_with
from .. import dating, source_search
from ..answer import Answer, Fix
from ..case import Case
from ..dating import Dated
from ..reading.command import flags_in
from ..reading.plain_errors import USAGE
from ..reading.refusals import ARGUMENT, CHOICE, refused_in
from ..reading.tracebacks import Failure
from ..sentences import Text, sentence

# argparse names the function that was to convert the value, and pydantic what it expected.
NOT_JSON = re.compile(r"\bloads\b|\b[Jj][Ss][Oo][Nn]\b|should be an object")
# A word that was meant as a flag: with one hyphen, or with a dash that an editor put in.
MISTYPED = re.compile(r"(?<!\S)(?:-|[\u2010-\u2015]-?)([a-z]+(?:[_-][a-z]+)+)")
MAX_FLAGS = 4


def answer(case: Case, failure: Failure) -> Answer | None:
    if failure.form != USAGE or failure.error is None or not case.report.names_vllm:
        return None
    if not (found := list(filter(None, _explain(case, failure.error.message)))):
        return None
    cause, change = (sum(parts, Text()) for parts in zip(*(one[:2] for one in found), strict=True))
    result = Answer("explained", cause, "client", failure, Fix(change))
    result.affected, result.evidence = found[0].affected, "The flags of every release were read."
    return case.explained(result, "serve.flag", refused_in(failure))


def _explain(case: Case, message: str) -> list[Dated | None]:
    release = case.releases.known("vllm")
    if message.startswith("unrecognized"):
        words = list(flags_in(message.replace(":", " ")))[:MAX_FLAGS]
        # A message that was typed again may be cut short.
        whole = (min((f for f in case.report.flags if f.startswith(w)), default=w) for w in words)
        flags = [flag.partition(".")[0] for flag in whole]
        return [_of_flag(case, flag, release) for flag in flags] + [_of_typo(message, release)]
    if choice := CHOICE.match(message):
        return [_of_choice(choice, release)]
    if (named := ARGUMENT.search(message)) and NOT_JSON.search(message):
        pairs = PAIRS.search(message.partition("[")[0])
        value = pairs_as_json(pairs[0]) if pairs else '{"KEY": VALUE}'
        change = sentence("write", words=f"{named[1]} '{value}'")
        return [Dated(sentence("flag-takes-json", flag=named[1]), change, "")]
    return []


def _of_typo(message: str, release: str | None) -> Dated | None:
    for word in list(MISTYPED.finditer(message))[:MAX_FLAGS]:
        flag = server_options.as_flag(word[1])
        if server_options.has(release or source_search.samples("vllm")[0], flag):
            return Dated(
                sentence("flag-is-mistyped", word=word[0]), sentence("write", words=flag), ""
            )
    return None


def _of_flag(case: Case, flag: str, release: str | None) -> Dated | None:
    having = releases_with(flag, server_options.has)
    if release in having.found:
        case.account.lead(sentence("flag-is-there", release=release, flag=flag))
        case.account.ask(sentence("ask-vllm-version"))
        return None
    if not having.found:
        near = nearest(flag, server_options.names_in(release or having.releases[-1]), cutoff=0.8)
        change = sentence("write", words=near) if near else sentence("drop", flag=flag)
        return Dated(sentence("flag-never-was", flag=flag), change, "")
    dated = dating.date(flag, having, release)
    if dated and dated.last:
        now = release or having.releases[-1]
        return dated._replace(advice=_in_place_of(case, flag, dated.last, now))
    return dated and dated._replace(advice=dated.advice + sentence("or-drop", name=flag))


def _in_place_of(case: Case, flag: str, last: str, release: str) -> Text:
    """Return what to do without the flag, by the notices of the last release that had it."""
    names = (name for text in server_options.notices(last, flag) for name in advice.names_in(text))
    for successor in (server_options.as_flag(name.partition(".")[0]) for name in names):
        if successor != flag and server_options.has(release, successor):
            if successor in case.report.flags:
                return sentence("drop-as-covered", flag=flag, successor=successor)
            return sentence("drop-for-successor", flag=flag, successor=successor)
    return sentence("drop-or-stay", flag=flag, last=last)


def _of_choice(choice: re.Match[str], release: str | None) -> Dated | None:
    flag, value = choice["flag"], choice["value"]
    choices = re.findall(r"[\w.-]*\w", choice["rest"].partition("from")[2])
    is_word = re.fullmatch(r"[\w.-]+", value)
    # Quotes show a stray space.
    cause = sentence("no-such-choice", value=value if is_word else repr(value), flag=flag)
    if is_word and not value.isdigit():  # Only a name can be dated from the sources.
        having = source_search.trace_name("vllm", value, release, choices)
        if (dated := dating.date(value, having, release)) and dated.first:
            return dated._replace(cause=cause + dated.cause)
        if near := nearest(value, choices, cutoff=0.8):
            return Dated(cause, sentence("write", words=near), "")
    return (
        Dated(cause, sentence("choose", choices=", ".join(choices[:12])), "") if choices else None
    )
