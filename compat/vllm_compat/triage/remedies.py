"""Work out what to change, from a message's words and the condition under which it is given."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from vllm_compat.checks.signature.domain.outlines import last_name
from vllm_compat.inputs import server_options
from vllm_compat.inputs.server_options import as_flag
from . import source_search, sources, upgrades
from .message_origins import Origin
from .sentences import Text, listed, sentence, title

MAX_CONDITIONS = MAX_KEYS = 3
NAME = re.compile(r"[A-Za-z][\w.-]{2,80}")
ADVISING = re.compile(
    r"(?i)\b(?:please|try|consider|you (?:can|must|should|need|may)|instead|use|set|pass|specify|upgrade)\b"
)
# Addressed to vLLM's developers, or pointing elsewhere.
NO_ADVICE = re.compile(r"(?i)\bissue\b|\breport\b|\blogs?\b|\babove\b")
# Flags that are also everyday words for what a message is about.
TOO_PLAIN = ("model", "config", "device", "task", "seed", "port", "host", "tokenizer")


class Remedy(NamedTuple):
    summary: Text
    cause: Text = Text()  # What it adds to the cause.


def for_origin(origin: Origin, releases: list[str], vllm: str | None) -> list[Remedy]:
    """Return the remedies. `releases` are those of the origin's project that may be the report's."""
    conditions = origin.statement.conditions
    if not (conditions or origin.statement.is_warning):
        return []  # It passes another error on.
    trees = filter(None, map(sources.syntax, reversed(conditions[-MAX_CONDITIONS:])))
    nodes = [node for tree in trees for node in ast.walk(tree)]
    found = [
        *_by_name(origin, nodes, releases, vllm),
        *_by_interface(origin),
        *_by_clash(origin, nodes),
    ]
    if origin.project == "vllm" and not found:
        found = list(_by_comparison(origin, nodes))[:1]
    if origin.project == "vllm":
        vllm = origin.release
    return found or list(_by_wording(origin, vllm or sources.current("vllm")[-1]))


def _value(origin: Origin, node: ast.AST) -> str | None:
    name = last_name(node)
    named = (
        text for code, text in origin.values.items() if name and code.rpartition(".")[2] == name
    )
    return origin.values.get(ast.unparse(node)) or next(named, None)


def _flag(origin: Origin, node: ast.AST) -> str | None:
    flag = as_flag(name := last_name(node))
    return flag if name not in TOO_PLAIN and server_options.has(origin.release, flag) else None


def _by_comparison(origin: Origin, nodes: list[ast.AST]) -> Iterator[Remedy]:
    """Yield a value that passes, where an option is compared with one that the message gives."""
    for node in nodes:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
            whole, flag = _value(origin, node.left) or "", _flag(origin, node.right)
            if flag and re.fullmatch(r"\d{1,6}", whole):
                sizes = ", ".join(str(n) for n in range(1, 65) if int(whole) % n == 0)
                yield Remedy(sentence("set-to-divisor", flag=flag, whole=whole, divisors=sizes))
        elif isinstance(node, ast.Compare) and len(node.ops) == 1:
            yield from _of_pair(origin, node.left, node.ops[0], node.comparators[0])


def _of_pair(origin: Origin, left: ast.expr, kind: ast.cmpop, right: ast.expr) -> Iterator[Remedy]:
    if isinstance(kind, ast.NotIn) and (flag := _flag(origin, left)):
        allowed = re.findall(r"[\w.-]+", _value(origin, right) or "")
        if choices := [choice.removeprefix("torch.") for choice in allowed[:12]]:
            # A limit must not shrink below the one that was asked for.
            given = _value(origin, left) or ""
            numbers = choices if given.isdigit() and "".join(choices).isdigit() else []
            words = f"{flag} {next((n for n in numbers if int(n) > int(given)), choices[0])}"
            of_many = sentence("pass-or-another", words=words, choices=", ".join(choices))
            yield Remedy(of_many if choices[1:] else sentence("pass", words=words))
    elif isinstance(kind, ast.Gt | ast.Lt):
        larger, smaller = (left, right) if isinstance(kind, ast.Gt) else (right, left)
        if words := _flag_with_bound(origin, smaller, larger):
            yield Remedy(sentence("pass-or-more", words=words))
        if words := _flag_with_bound(origin, larger, smaller):
            yield Remedy(sentence("pass-or-less", words=words))


def _flag_with_bound(origin: Origin, option: ast.expr, other: ast.expr) -> str:
    bound = re.search(r"(?<![\w.])\d{1,9}(?!\w)", _value(origin, other) or "")
    return f"{flag} {bound[0]}" if bound and (flag := _flag(origin, option)) else ""


def _by_name(
    origin: Origin, nodes: list[ast.AST], releases: list[str], vllm: str | None
) -> Iterator[Remedy]:
    """Yield another release to install, where a name that it has is looked up in vain."""
    lookups = [
        n for n in nodes if isinstance(n, ast.Compare) and isinstance(n.ops[0], ast.NotIn | ast.Is)
    ]
    given = [text.strip("[]'\"") for text in origin.values.values()]
    names = [text for text in given[:1] if NAME.fullmatch(text) and not text.startswith("torch.")]
    # A config's own dict is quoted where one of its keys is not understood.
    keys = [key for text in given if text[:1] == "{" for key in re.findall(r"'(\w+_\w+)':", text)]
    for name in names if names and lookups else keys[:MAX_KEYS]:
        siblings = re.findall(r"[\w-]+", " ".join(given[1:])) if name in names else []
        having = source_search.trace_name(origin.project, name, origin.release, siblings)
        if not (having.found and (lacking := [v for v in releases if v not in having.found])):
            continue
        release = lacking[-1]
        if first := having.first_after(release):
            cause, advice = upgrades.for_newer_name(name, having, first, vllm)
            if lookups and (key := last_name(lookups[0].left)):
                if old := _older_name(origin.project, name, first, having.found[first], release):
                    advice += sentence("use-older-name", key=key, old=old)
        elif having.first_after(lacking[0]):
            cause, advice = upgrades.for_passing_name(name, having)
        else:
            cause, last = sentence("name-is-gone", name=name), having.last_before(release)
            advice = sentence("install-last", project=title(origin.project), last=last)
        yield Remedy(advice, cause)
        return


def _by_clash(origin: Origin, nodes: list[ast.AST]) -> Iterator[Remedy]:
    """Yield an earlier release, where vLLM registers a name that transformers has since taken."""
    is_there = any(isinstance(n, ast.Compare) and isinstance(n.ops[0], ast.In) for n in nodes)
    name = next(iter(origin.values.values()), "")
    if is_there and origin.statement.function == "register" and NAME.fullmatch(name):
        having = source_search.trace_name(origin.project, name, origin.release)
        if (first := having.first_after(None)) in having.releases[1:]:
            project = title(origin.project)
            before = having.releases[having.releases.index(first) - 1]
            cause = sentence("name-clashes", project=project, name=name, first=first)
            yield Remedy(sentence("install-or-upgrade", project=project, version=before), cause)


def _older_name(project: str, name: str, first: str, path: str, release: str) -> str | None:
    """Return a class of `release` that the release `first` keeps as an alias of the new name."""
    for file in dict.fromkeys([path, *sources.files_with(project, first, f" = {name}\n")]):
        text = sources.text(project, first, file)
        for alias in re.findall(rf"(?m)^(\w+) = {re.escape(name)}$", text):
            if sources.files_with(project, release, f"class {alias}("):
                return str(alias)
    return None


def _by_interface(origin: Origin) -> Iterator[Remedy]:
    """Yield the release in which a model's class gains the feature that it lacks."""
    found = re.search(r"(?:not support|[Nn]o support for) (\w+)", " ".join(origin.statement.pieces))
    if not found or origin.project != "vllm":
        return
    for name in (text for text in origin.values.values() if re.fullmatch(r"[A-Z]\w+", text)):
        files = sources.files_with("vllm", origin.release, f"class {name}(")
        header = rf"(?i)class {name}\([^)]*\bSupports{found[1]}\b"
        if first := source_search.trace_pattern("vllm", files, header).first_after(origin.release):
            yield Remedy(sentence("upgrade-for-feature", first=first, name=name, feature=found[1]))


def _by_wording(origin: Origin, vllm: str) -> Iterator[Remedy]:
    """Yield the advice that the message itself gives."""
    whole = " ".join("...".join(origin.statement.pieces).split())
    parts = re.split(r"(?<=[a-z`)'.])[.!] +", whole)
    advice = [part for part in parts if ADVISING.search(part) and not NO_ADVICE.search(part)]
    written = re.findall(r"--[a-z][\w.-]*\w(?:=\w+)?", " ".join(advice))
    if flags := written or _spelt_out(" ".join(advice), vllm):
        quoted = [f"`{flag}`" for flag in dict.fromkeys(flags)]
        yield Remedy(sentence("start-with", flags=listed(quoted[:2])))
    elif advice:
        yield Remedy(sentence("do-as-asked", advice=advice[-1].rstrip(".")))
    elif origin.project == "vllm" and (flags := _spelt_out(whole.partition("caused by")[2], vllm)):
        yield Remedy(sentence("change-blamed", flag=flags[0]))
    if flags[:1] == ["--chat-template"]:
        yield Remedy(sentence("use-completions"))


def _spelt_out(text: str, vllm: str) -> list[str]:
    """Return the longest flag whose words stand in the text, as in "the chat template"."""
    words = re.findall(r"[a-z]+", text.lower())
    runs = (words[at : at + size] for size in (4, 3, 2) for at in range(len(words) - size + 1))
    return [flag for run in runs if server_options.has(vllm, flag := "--" + "-".join(run))][:1]
