"""Record a release's flags, their defaults and the successors of those that went, from its parser."""

import json
from collections.abc import Iterable, Iterator

from packaging.version import Version

from vllm_compat.checks.context import Context
from vllm_compat.checks.serve import successors
from vllm_compat.checks.serve.defaults import fixed_defaults
from vllm_compat.checks.serve.parser import Parser, job_in
from vllm_compat.inputs import server_options
from vllm_compat.inputs.deployments.options import Option
from vllm_compat.runtime.environments.environment import Request
from vllm_compat_worker import protocol
from .records import FLAG, NOT_NEEDED, VARIABLE, Table, place_release

# The first release that has run on the CPU path.
FIRST = Version("0.5.3")
# A value that is not known: see `words.UNKNOWN`.
ANY_VALUE = "\U000f0000"


def not_yet_asked(table: Table) -> list[str]:
    return [v for v in table.releases if Version(v) >= FIRST and v not in table.parsed]


def record(table: Table, release: str, context: Context) -> None:
    """Install the release, and put what its parser says in the place of what its source showed."""
    workspace = context.workspace(Request(release))
    defaults = fixed_defaults(workspace, protocol.SERVE)
    with job_in(workspace) as job:
        parser = Parser(job, protocol.SERVE)
        entries = parser, Parser(job, protocol.MODULE)
        flags = [flags_of(entry, table.names[FLAG]) for entry in entries if entry.exists]
        table.set_names(FLAG, release, set().union(*flags))
        for flag in {*table.defaults, *defaults}:
            values = [json.dumps(defaults[flag])] if flag in defaults else []
            place_release(table.defaults.setdefault(flag, {}), release, values)
        table.successors.update(_successors(table, release, parser))
    table.parsed = sorted({*table.parsed, release}, key=Version)


def flags_of(parser: Parser, candidates: Iterable[str]) -> set[str]:
    """Return the declared flags, and the candidates that the parser turns into one of those."""
    declared = {Option(flag, ()).name for flag in parser.flags} - {"-h", "--help"}
    # argparse also takes the beginning of a flag, and a short flag that runs into its value.
    distinct = (
        flag
        for flag in candidates
        if not any(own.startswith(flag) or own == flag[:2] for own in parser.flags)
    )
    return declared | {flag for flag in distinct if parser.takes(Option(flag, ("1",)))}


def _successors(table: Table, release: str, parser: Parser) -> Iterator[tuple[str, str]]:
    """Yield the successor of each name that has gone since the last parser that was asked."""
    earlier = table.releases[: table.releases.index(release)]
    since = max((earlier.index(v) for v in table.parsed if v in earlier), default=len(earlier) - 1)
    for kind in (FLAG, VARIABLE):
        last = {name: v for v in earlier[since:] for name in table.names_of(kind, v)}
        for name in last.keys() - table.names_of(kind, release):
            before, default = last[name], next(iter(table.defaults.get(name, ())), None)
            notices = server_options.notices(before, name)
            is_switch = default in ("true", "false") or name.startswith("--no-")
            old = Option(name, () if is_switch else (ANY_VALUE,))
            if kind == FLAG:
                found = _for_flag(parser, old, notices)
            else:
                found = [*filter(None, [successors.for_variable(parser, name, ANY_VALUE, notices)])]
            if found:
                words = (" ".join(word for word in new.typed if word != ANY_VALUE) for new in found)
                yield name, " or ".join(words)
            elif successors.is_needless(old, notices, set()):
                yield name, NOT_NEEDED


def _for_flag(parser: Parser, old: Option, notices: list[str]) -> list[Option]:
    """Return every successor, since which one fits may depend on the value."""
    found: list[Option] = []
    leads = successors.Leads(notices)
    while new := successors.for_flag(parser, old, leads, {one.name for one in found}):
        if new in found:
            break
        found.append(new)
    return found
