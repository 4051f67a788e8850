"""Work out what to change, from the condition under which a message is given."""

import ast
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from vllm_compat.checks.signature.domain.outlines import last_name
from vllm_compat.inputs import server_options
from vllm_compat.inputs.history import History
from vllm_compat.inputs.requests import fields
from vllm_compat.inputs.server_options import as_flag
from . import dating, message_advice, source_search, sources
from .case import Case
from .message_origins import Origin
from .sentences import Text, sentence, title

MAX_CONDITIONS = MAX_KEYS = 3
NAME = re.compile(r"[A-Za-z][\w.-]{2,80}")
NUMBER = re.compile(r"(?<![\w.])\d{1,9}(?:\.\d{1,4})?(?!\w)")
LOWERING = re.compile(r"(?i)\b(?:decreas|reduc|lower)\w* `?(\w+_\w+|\w+ [a-z]+ [a-z]+)")
UNSUPPORTED = re.compile(
    r"(?i)\b(?:not (?:yet |currently )?|un)support|\bonly supports?\b|\bnot compatible"
)
# Where a request is checked, and how its fields are read there.
REQUEST_FILES = re.compile(r"entrypoints/|_params\.py|processor\.py|llm_engine\.py")
REQUEST_FIELD = re.compile(
    r"(?:request\.|params\.|self\.|data\.get\('|data\['|(?<![\w.])(?=[a-z]+_))(\w+)"
)
# Flags that are also everyday words for what a message is about.
TOO_PLAIN = ("model", "config", "device", "task", "seed", "port", "host", "tokenizer")


class Remedy(NamedTuple):
    summary: Text
    cause: Text = Text()  # What it adds to the cause.


def for_origin(
    case: Case, origin: Origin, having: History[Origin], reported: str | None
) -> list[Remedy]:
    """Return the remedies. `reported` is the report's release, if it is one of those `having` it."""
    releases = [reported] if reported else list(having.found)
    conditions, vllm = origin.statement.conditions, case.releases.known("vllm")
    if not (conditions or origin.statement.is_warning):
        return []  # It passes another error on.
    trees = filter(None, map(sources.syntax, reversed(conditions[-MAX_CONDITIONS:])))
    nodes = [node for tree in trees for node in ast.walk(tree)]
    found = [*_by_name(origin, nodes, releases, vllm), *_by_clash(origin, nodes, vllm)]
    if origin.project == "vllm":
        vllm, found = origin.release, [*found, *_by_interface(origin)]
        found = found or [*_by_comparison(origin, nodes), *_by_name_served(case, origin)][:1]
    if found:
        return found
    advice = message_advice.of(origin, vllm or sources.current("vllm")[-1], having.found.values())
    if origin.project == "vllm":
        advice += [*_by_config_key(origin, nodes), *_by_place(case, origin, bool(advice))]
    return list(map(Remedy, advice))


def _by_place(case: Case, origin: Origin, is_advised: bool) -> Iterator[Text]:
    """Yield the way round a refusal of the engine, an adapter, a request's field or an option."""
    words, guard = " ".join(origin.statement.pieces), " ".join(origin.statement.conditions[-3:])
    is_unsupported = UNSUPPORTED.search(words) and not origin.statement.is_warning
    declared = {name for one in fields.CLASSES for name in fields.declared_by(origin.release, one)}
    sent = [name for name in REQUEST_FIELD.findall(guard) if name in declared - {"model"}]
    shown = (code.rpartition(".")[2] for code in origin.values)
    given = [name for name in shown if case.report.options.get(name)]
    if is_unsupported and re.search(r"V1\b", words):
        yield sentence("use-first-engine", last=with_both_engines().last_before(None))
    elif origin.path.startswith("vllm/lora/") and (is_unsupported or is_advised):
        yield sentence("merge-adapter")
    elif sent and REQUEST_FILES.search(origin.path) and not (is_advised and "--" in words):
        yield sentence("change-field", name=sent[-1])
    elif given and not is_advised:
        yield sentence(
            "change-option", words=f"{as_flag(given[0])} {case.report.options[given[0]]}"
        )


def _value(origin: Origin, node: ast.AST) -> str:
    """Return what the message has for this part of the condition, perhaps in another unit."""
    use = rf"\b{re.escape(last_name(node) or '?')}\b(?![.\[(])"
    within = (text for code, text in origin.values.items() if re.search(use, code))
    return origin.values.get(ast.unparse(node)) or next(within, "")


def _flag(origin: Origin, node: ast.AST) -> str | None:
    flag = as_flag(name := last_name(node))
    return flag if name not in TOO_PLAIN and server_options.has(origin.release, flag) else None


def _by_comparison(origin: Origin, nodes: list[ast.AST]) -> Iterator[Remedy]:
    """Yield a value that passes, where the message gives the values that are compared."""
    for node in nodes:
        match node:
            case ast.BinOp(left=left, op=ast.Mod(), right=right):
                whole, flag = _value(origin, left), _flag(origin, right)
                if flag and re.fullmatch(r"\d{1,6}", whole):
                    sizes = ", ".join(str(n) for n in range(1, 65) if int(whole) % n == 0)
                    yield Remedy(sentence("set-to-divisor", flag=flag, whole=whole, divisors=sizes))
            case ast.Compare(left=left, ops=[ast.NotIn()], comparators=[right]):
                yield from _of_choices(origin, left, right)
            case ast.Compare(left=left, ops=[ast.Gt()], comparators=[right]):
                yield from _of_bound(origin, left, right)
            case ast.Compare(left=left, ops=[ast.Lt()], comparators=[right]):
                yield from _of_bound(origin, right, left)


def _of_choices(origin: Origin, option: ast.expr, allowed: ast.expr) -> Iterator[Remedy]:
    choices = re.findall(r"[\w.-]+", _value(origin, allowed).replace("torch.", ""))[:12]
    if choices and (flag := _flag(origin, option)):
        given = _value(origin, option)
        # A limit must not shrink below the one that was asked for.
        numbers = choices if given.isdigit() and "".join(choices).isdigit() else []
        words = f"{flag} {next((n for n in numbers if int(n) > int(given)), choices[0])}"
        of_many = sentence("pass-or-another", words=words, choices=", ".join(choices))
        yield Remedy(of_many if choices[1:] else sentence("pass", words=words))


def _of_bound(origin: Origin, larger: ast.expr, smaller: ast.expr) -> Iterator[Remedy]:
    much, little = (NUMBER.search(_value(origin, node)) for node in (larger, smaller))
    if much and (flag := _flag(origin, smaller)):
        yield Remedy(sentence("pass-or-more", words=f"{flag} {much[0]}"))
    if little and (flag := _flag(origin, larger)):
        yield Remedy(sentence("pass-or-less", words=f"{flag} {little[0]}"))
    # The larger side grows with the option that the message says to lower.
    for words in LOWERING.findall("".join(origin.statement.pieces)):
        option = ast.Name(words.lower().replace(" ", "_"))
        pairs = zip(origin.statement.pieces, origin.statement.fields, strict=False)
        beside = (
            origin.values.get(code, "") for text, code in pairs if text.endswith(f"{words} (")
        )
        flag, given = _flag(origin, option), NUMBER.fullmatch(next(beside, _value(origin, option)))
        if flag and given and much and little and float(much[0]):
            scaled = float(given[0]) * float(little[0]) / float(much[0])
            # The message's figures are rounded, so this is rounded down further.
            is_share = "." in given[0]
            value = math.floor(scaled * 100) / 100 if is_share else int(scaled * 0.99) // 16 * 16
            yield from [Remedy(sentence("pass-or-less", words=f"{flag} {value}"))] * (value > 0)


def _by_config_key(origin: Origin, nodes: list[ast.AST]) -> Iterator[Text]:
    """Yield the key of the model's config, where the condition is that it lacks this switch."""
    for node in nodes:
        if isinstance(node, ast.UnaryOp) and "model_config." in ast.unparse(node):
            key = last_name(node.operand)
            if sources.files_with("vllm", origin.release, f'hf_config, "{key}", False'):
                yield sentence("declare-key", key=key, overrides=f'{{"{key}": true}}')


def _by_name_served(case: Case, origin: Origin) -> Iterator[Remedy]:
    report, name = case.report, origin.values.get("request.model")
    if name and len(origin.values) == 1 and name not in report.served_names:
        served = [one for one in report.served_names or report.models[:1] if one != name]
        cause = sentence("serves-others", names=", ".join(served)) if served else Text()
        yield Remedy(sentence("name-as-served", name=name), cause)


def with_both_engines() -> History[str]:
    """Return the releases in which VLLM_USE_V1 chooses between two engines."""
    choosing = r"(?s)class LLMEngine.*VLLM_USE_V1"
    return source_search.trace_pattern("vllm", ["vllm/engine/llm_engine.py"], choosing)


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
        lacking = [release for release in releases if release not in having.found]
        # Of the releases that may be the report's, one from before the name is the likelier.
        release = next((v for v in reversed(lacking) if having.first_after(v)), None)
        if lacking and (dated := dating.date(name, having, release or lacking[-1], vllm)):
            advice, key = dated.advice, lookups and last_name(lookups[0].left)
            if key and release and dated.first:
                path = having.found[dated.first]
                if old := _older_name(origin.project, name, dated.first, path, release):
                    advice += sentence("use-older-name", key=key, old=old)
            yield Remedy(advice, dated.cause)
            return


def _by_clash(origin: Origin, nodes: list[ast.AST], vllm: str | None) -> Iterator[Remedy]:
    """Yield other releases, where vLLM registers a name that transformers has since taken."""
    is_there = any(isinstance(n, ast.Compare) and isinstance(n.ops[0], ast.In) for n in nodes)
    name = next(iter(origin.values.values()), "")
    if is_there and origin.statement.function == "register" and NAME.fullmatch(name):
        having = source_search.trace_name(origin.project, name, origin.release)
        if (first := having.first_after(None)) in having.releases[1:]:
            project = title(origin.project)
            before = having.releases[having.releases.index(first) - 1]
            advice = dating.go_back(origin.project, before, vllm)
            call = f'register("{name}"'
            starts = [*filter(None, [vllm]), *source_search.samples("vllm")]
            files = next(filter(None, (sources.files_with("vllm", v, call) for v in starts)), ())
            clashing = source_search.trace_pattern("vllm", files, rf"{re.escape(call)}, \w+\)")
            if clashing.found and (free := clashing.gone_after(next(iter(clashing.found)))):
                advice += sentence("or-upgrade-vllm", first=free)
            yield Remedy(advice, sentence("name-clashes", project=project, name=name, first=first))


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
    for name in (text for text in origin.values.values() if re.fullmatch(r"[A-Z]\w+", text)):
        if found and (files := sources.files_with("vllm", origin.release, f"class {name}(")):
            header = rf"(?i)class {name}\([^)]*\bSupports{found[1]}\b"
            having = source_search.trace_pattern("vllm", files, header)
            if first := having.first_after(origin.release):
                yield Remedy(
                    sentence("upgrade-for-feature", first=first, name=name, feature=found[1])
                )
