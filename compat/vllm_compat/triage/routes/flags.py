"""A command line that the server's parser refuses."""

import re
import shlex

from vllm_compat.checks.serve.successors import PAIRS, pairs_as_json
from vllm_compat.core.errors import nearest
from vllm_compat.core.ranges import as_ranges
from vllm_compat.inputs import advice as notices
from vllm_compat.inputs import server_options
from .. import history, sources
from ..account import Answer, advice
from ..case import Case
from ..reading.command import flags_in
from ..reading.told import USAGE
from ..reading.tracebacks import Failure

CHOICE = re.compile(
    r"argument (?P<flag>--[\w-]+)\S*: invalid choice: "
    r"(?P<quote>')?(?P<value>(?(quote)[\w., =/-]{1,80}|\d+\b))(?(quote)')(?P<rest>.*)"
)
ARGUMENT = re.compile(r"argument (?:-\w+/)?(--[\w-]+)")
# argparse names the function that was to convert the value.
NOT_JSON = re.compile(rf"({PAIRS.pattern})'? .{{0,60}}\b(?:loads|[Jj][Ss][Oo][Nn])\b")
MAX_FLAGS = 4
# The cause, the change to make, and the affected releases.
Told = tuple[str, str, str | None]


def answer(case: Case, failure: Failure) -> Answer | None:
    if failure.form != USAGE or failure.error is None or not case.report.names_vllm:
        return None
    release, message = case.releases.known("vllm"), failure.error.message
    if message.startswith("unrecognized"):
        flags = dict(list(flags_in(message).items())[:MAX_FLAGS])
        told = [own for flag in flags if (own := _of_flag(case, flag.partition(".")[0], release))]
    elif choice := CHOICE.match(message):
        flags = flags_in(shlex.join([choice["flag"], choice["value"]]))
        told = [own for own in [_of_choice(choice, release)] if own]
    else:
        named = ARGUMENT.findall(message)[:1]
        flags, told = {flag: case.report.flags.get(flag) for flag in named}, []
        if named and (pairs := NOT_JSON.search(message)):
            flags = {named[0]: pairs[1]}
            cause = f"This vLLM takes `{named[0]}` only as JSON."
            told = [(cause, f"Write `{named[0]} '{pairs_as_json(pairs[1])}'`.", None)]
    result = _explained(case, failure, told)
    runnable = case.releases.runnable("vllm")
    return (runnable and _run(case, failure, runnable, flags, result)) or result


def _of_flag(case: Case, flag: str, release: str | None) -> Told | None:
    current = sources.current("vllm")
    has_it = sources.each(current, lambda version: server_options.has(version, flag))
    having = history.History("vllm", {version: True for version in current if has_it[version]})
    if release in having.found:
        case.account.known.append(f"vLLM {release} has `{flag}` in its source.")
        case.account.ask("What does `vllm --version` print where it fails?")
        return None
    lacking = f"vLLM {as_ranges((v for v in current if not has_it[v]), current)}"
    if not having.found:
        near = nearest(flag, server_options.names_in(release or current[-1]), cutoff=0.8)
        change = f"Write `{near}`." if near else f"Drop `{flag}`."
        return f"No vLLM release has the flag `{flag}`.", change, None
    is_current = current[-1] in having.found
    if first := having.first_after(release) if release or is_current else None:
        cause = f"The flag `{flag}` is newer than this vLLM: it is there from {first} on."
        return cause, f"Upgrade to vLLM {first} or later, or drop `{flag}`.", lacking
    last = having.last_before(release)
    assert last is not None
    gone = current[current.index(last) + 1]
    cause = f"The flag `{flag}` is last in vLLM {last}, and gone from {gone}."
    return cause, _in_place_of(case, flag, last, release or gone), lacking


def _in_place_of(case: Case, flag: str, last: str, release: str) -> str:
    advised = (own for text in server_options.notices(last, flag) for own in notices.names_in(text))
    named = (server_options.as_flag(own.partition(".")[0]) for own in advised)
    successor = next(
        (own for own in named if own != flag and server_options.has(release, own)), None
    )
    if successor in case.report.flags:
        return f"Drop `{flag}`; `{successor}` is enough."
    if successor:
        return f"Drop `{flag}`, and use `{successor}`, as its deprecation notice says."
    return f"Drop `{flag}`, or stay on vLLM {last}."


def _of_choice(choice: re.Match[str], release: str | None) -> Told | None:
    flag, value = choice["flag"], choice["value"]
    listed = re.findall(r"[\w.-]*\w", choice["rest"].partition("from")[2])
    is_word = re.fullmatch(r"[\w.-]+", value)
    # Quotes show a stray space.
    cause = f"This vLLM has no value `{value if is_word else repr(value)}` for `{flag}`."
    choose = (cause, f"Choose one of {', '.join(listed[:12])}.", None) if listed else None
    if value.isdigit() or not is_word:  # Only a name can be dated from the sources.
        return choose
    having = history.of_name("vllm", value, release, listed)
    is_open = release not in having.found and (
        release or sources.current("vllm")[-1] in having.found
    )
    if is_open and (first := having.first_after(release)):
        cause += f" `{value}` is newer than that release: vLLM has it from {first} on."
        return cause, f"Upgrade to vLLM {first} or later.", f"vLLM before {first}"
    if near := nearest(value, listed, cutoff=0.8):
        return cause, f"Write `{near}`.", None
    return choose


def _explained(case: Case, failure: Failure, told: list[Told]) -> Answer | None:
    if not told:
        return None
    cause = " ".join(own[0] for own in told)
    result = Answer("explained", cause, "client", failure, affected=told[0][2])
    result.evidence = "The flags of every release were read."
    result.fix = advice(" ".join(own[1] for own in told))
    return case.explained(result, "serve.flag")


def _run(
    case: Case, failure: Failure, release: str, flags: dict[str, str | None], read: Answer | None
) -> Answer | None:
    """Only flags and plain values are put to the parser, since it opens and imports what others name."""
    given = {**flags, **case.report.flags}
    words = [
        word for flag, value in given.items() if value is not None for word in (flag, value) if word
    ]
    script = case.folder.write_input(
        "command", ".sh", f"vllm serve YOUR_MODEL {shlex.join(words)}\n"
    )
    group = {"vllm": release, "deployments": script, "checks": ["serve"]}
    if read:
        read.groups = [group]
    for judged in case.attempt(group):
        for finding in (
            f for f in judged.outcome.findings if f.name in flags and f.severity == "error"
        ):
            result = read or Answer("", finding.message, "client", failure)
            result.verdict, result.finding, result.groups = "reproduced", finding, [group]
            result.evidence = f"The parser of vLLM {release} refused the flag."
            # Dropping the flag is no fix where the advice is to upgrade.
            if finding.fix and not (result.fix and result.fix["summary"].startswith("Upgrade")):
                result.fix = {**finding.fix, "summary": (result.fix or finding.fix)["summary"]}
                if None in given.values():
                    result.remarks.append(
                        "Flags with a path or a key are left out of that command."
                    )
            return result
    return None
