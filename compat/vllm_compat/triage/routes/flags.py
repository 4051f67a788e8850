"""A command line that the server's parser refuses."""

import re
import shlex
from dataclasses import dataclass

from vllm_compat.checks.serve.successors import PAIRS, pairs_as_json
from vllm_compat.core.errors import nearest
from vllm_compat.core.ranges import as_ranges
from vllm_compat.inputs import advice, server_options
from vllm_compat.inputs.history import releases_with
from .. import source_search, upgrades
from ..answer import Answer, Fix
from ..case import Case
from ..reading.command import flags_in
from ..reading.plain_errors import USAGE
from ..reading.tracebacks import Failure
from ..sentences import Text, sentence
from . import runs

CHOICE = re.compile(
    r"argument (?P<flag>--[\w-]+)\S*: invalid choice: "
    r"(?P<quote>')?(?P<value>(?(quote)[\w., =/-]{1,80}|\d+\b))(?(quote)')(?P<rest>.*)"
)
ARGUMENT = re.compile(r"argument (?:-\w+/)?(--[\w-]+)")
# argparse names the function that was to convert the value.
NOT_JSON = re.compile(rf"({PAIRS.pattern})'? .{{0,60}}\b(?:loads|[Jj][Ss][Oo][Nn])\b")
MAX_FLAGS = 4


@dataclass(frozen=True)
class Explanation:
    """What the sources show of one refused flag."""

    cause: Text
    change: Text
    affected: str | None = None
    is_upgrade: bool = False


def answer(case: Case, failure: Failure) -> Answer | None:
    if failure.form != USAGE or failure.error is None or not case.report.names_vllm:
        return None
    flags, found = _explain(case, failure.error.message)
    result = None
    if found:
        cause = sum((e.cause for e in found), Text())
        fix = Fix(sum((e.change for e in found), Text()))
        result = Answer("explained", cause, "client", failure, fix, affected=found[0].affected)
        result.evidence = "The flags of every release were read."
        case.explained(result, "serve.flag", flags)
    if release := case.releases.runnable("vllm"):
        # A command without the flag is no fix where the advice is to upgrade.
        wants_command = not any(explanation.is_upgrade for explanation in found)
        return _run(case, failure, release, flags, result, wants_command)
    return result


def _explain(case: Case, message: str) -> tuple[dict[str, str | None], list[Explanation]]:
    """Return the flags that argparse's message refuses, and what the sources show of them."""
    release, found = case.releases.known("vllm"), list[Explanation | None]()
    if message.startswith("unrecognized"):
        flags = dict(list(flags_in(message).items())[:MAX_FLAGS])
        found = [_of_flag(case, flag.partition(".")[0], release) for flag in flags]
    elif choice := CHOICE.match(message):
        flags = flags_in(shlex.join([choice["flag"], choice["value"]]))
        found = [_of_choice(choice, release)]
    else:
        named = ARGUMENT.findall(message)[:1]
        flags = {flag: case.report.flags.get(flag) for flag in named}
        if named and (pairs := NOT_JSON.search(message)):
            flags = {named[0]: pairs[1]}
            change = sentence("write", words=f"{named[0]} '{pairs_as_json(pairs[1])}'")
            found = [Explanation(sentence("flag-takes-json", flag=named[0]), change)]
    return flags, list(filter(None, found))


def _of_flag(case: Case, flag: str, release: str | None) -> Explanation | None:
    having = releases_with(flag, server_options.has)
    if release in having.found:
        case.account.known.append(sentence("flag-is-there", release=release, flag=flag))
        case.account.ask(sentence("ask-vllm-version"))
        return None
    newest = having.releases[-1]
    if not having.found:
        near = nearest(flag, server_options.names_in(release or newest), cutoff=0.8)
        change = sentence("write", words=near) if near else sentence("drop", flag=flag)
        return Explanation(sentence("flag-never-was", flag=flag), change)
    lacking = f"vLLM {as_ranges({*having.releases} - {*having.found}, having.releases)}"
    if (release or newest in having.found) and (first := having.first_after(release)):
        cause = sentence("flag-is-newer", flag=flag, first=first)
        change = sentence("upgrade-or-drop", first=first, name=flag)
        if not having.stays_from(first):
            cause, change = upgrades.for_passing_name(flag, having)
        return Explanation(cause, change, lacking, is_upgrade=True)
    last = str(having.last_before(release))
    gone = having.releases[having.releases.index(last) + 1]
    cause = sentence("flag-is-gone", flag=flag, last=last, gone=gone)
    return Explanation(cause, _in_place_of(case, flag, last, release or gone), lacking)


def _in_place_of(case: Case, flag: str, last: str, release: str) -> Text:
    """Return what to do without the flag, by the notices of the last release that had it."""
    names = (name for text in server_options.notices(last, flag) for name in advice.names_in(text))
    for successor in (server_options.as_flag(name.partition(".")[0]) for name in names):
        if successor != flag and server_options.has(release, successor):
            if successor in case.report.flags:
                return sentence("drop-as-covered", flag=flag, successor=successor)
            return sentence("drop-for-successor", flag=flag, successor=successor)
    return sentence("drop-or-stay", flag=flag, last=last)


def _of_choice(choice: re.Match[str], release: str | None) -> Explanation | None:
    flag, value = choice["flag"], choice["value"]
    choices = re.findall(r"[\w.-]*\w", choice["rest"].partition("from")[2])
    is_word = re.fullmatch(r"[\w.-]+", value)
    # Quotes show a stray space.
    cause = sentence("no-such-choice", value=value if is_word else repr(value), flag=flag)
    if is_word and not value.isdigit():  # Only a name can be dated from the sources.
        having = source_search.trace_name("vllm", value, release, choices)
        is_lacking = release not in having.found if release else having.releases[-1] in having.found
        if is_lacking and (first := having.first_after(release)):
            newer, change = upgrades.for_newer_name(value, having, first)
            return Explanation(cause + newer, change, f"vLLM before {first}", is_upgrade=True)
        if near := nearest(value, choices, cutoff=0.8):
            return Explanation(cause, sentence("write", words=near))
    change = sentence("choose", choices=", ".join(choices[:12]))
    return Explanation(cause, change) if choices else None


def _run(
    case: Case,
    failure: Failure,
    release: str,
    refused: dict[str, str | None],
    explained: Answer | None,
    wants_command: bool,
) -> Answer | None:
    """Put the command to the release's parser. Return `explained` unless that refuses the flag too.

    Only flags and plain values are passed, since the parser opens and imports what others name.
    """
    given = {**refused, **case.report.flags}
    words = [word for pair in given.items() if pair[1] is not None for word in pair if word]
    command = f"vllm serve YOUR_MODEL {shlex.join(words)}\n"
    script = case.folder.write_input("command", ".sh", command)
    group = {"vllm": release, "deployments": script, "checks": ["serve"]}
    if explained:
        explained.groups = [group]
    findings = (finding for judged in case.attempt(group) for finding in judged.outcome.findings)
    finding = next((f for f in findings if f.name in refused and f.severity == "error"), None)
    if finding is None:
        return explained
    result = explained or Answer("reproduced", runs.cause_of(finding), "client", failure)
    result.verdict, result.finding, result.groups = "reproduced", finding, [group]
    result.evidence = f"The parser of vLLM {release} refused the flag."
    if finding.fix and wants_command:
        result.fix = (
            Fix(result.fix.summary, finding.fix) if result.fix else Fix.of_check(finding.fix)
        )
        if None in given.values():
            result.remarks.append("Flags with a path or a key are left out of that command.")
    return result
