"""The server flags and variables that each release has, and what it says of them.

This reads sources, and installs nothing. It dates a name and finds advice; whether a release takes a
flag is for its own parser to say.
"""

import ast
import functools
import itertools
import re
from collections.abc import Iterator

from packaging.version import Version

from vllm_compat.core.files import decode
from vllm_compat.runtime.index import selection
from .trees import SourceTree, parse_source, release_tree

FLAG_FILES = re.compile(
    r"vllm/(engine/arg_utils|entrypoints/(openai|common|launchers)/cli_args)\.py"
)
NOTICE_FILES = re.compile(rf"{FLAG_FILES.pattern}|vllm/(envs|config(/\w+)?)\.py")
VARIABLE_FILE = "vllm/envs.py"
FLAG = re.compile(r"""['"](--[a-z][\w-]*)['"]""")
VARIABLE = re.compile(r"""['"](VLLM_\w+)['"]""")
ADVICE = re.compile(r"(?i)deprecat|instead|replace|removed|no longer")
MOVED = "Its value goes to"
# Before this, the server's flags lay elsewhere, and there was no list of variables.
READABLE = ">=0.4.2"


def as_flag(name: str) -> str:
    return "--" + name.lstrip("-").replace("_", "-")


def as_name(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


@functools.cache
def names_in(version: str) -> frozenset[str]:
    """Return a release's server flags, without their negations, and its variables."""
    tree, names = release_tree(version), set[str]()
    for path in filter(FLAG_FILES.fullmatch, tree.names):
        source = tree.read(path)
        names.update(map(as_flag, FLAG.findall(decode(source))))
        if path.endswith("cli_args.py"):  # Each field of these classes becomes a flag.
            classes = (n for n in parse_source(source).body if isinstance(n, ast.ClassDef))
            fields = (n for holder in classes for n in holder.body if isinstance(n, ast.AnnAssign))
            names.update(as_flag(ast.unparse(field.target)) for field in fields)
    return frozenset(names | variables_in(tree))


def variables_in(tree: SourceTree) -> set[str]:
    is_listed = VARIABLE_FILE in tree.names
    return set(VARIABLE.findall(decode(tree.read(VARIABLE_FILE))) if is_listed else ())


def has(version: str, name: str) -> bool:
    return not names_in(version).isdisjoint({name, name.replace("--no-", "--", 1)})


def last_before(version: str, name: str) -> str | None:
    """Return the last earlier release that has the flag or variable."""
    earlier = [v for v in selection.select("vllm", [READABLE]) if Version(v) < Version(version)]
    return _nearest(earlier[::-1], name)


def first_after(version: str, name: str) -> str | None:
    later = [v for v in selection.select("vllm", [READABLE]) if Version(v) > Version(version)]
    return _nearest(later, name)


def unread_variable(version: str, name: str) -> tuple[str | None, str | None]:
    """Return a sentence on a variable that this release does not read, and the last that did.

    There is no sentence for one that no release reads, since that is the user's own.
    """
    if last := last_before(version, name):
        return no_longer_read(name, last), last
    first = first_after(version, name)
    return first and f"{name} is not read yet; the first release that reads it is {first}.", None


def no_longer_read(name: str, last: str) -> str:
    return f"{name} is no longer read; the last release that reads it is {last}."


def _nearest(releases: list[str], name: str) -> str | None:
    """Return the first of these releases that has the name.

    A series is read in full only if one of its ends has it, which spares reading most of them.
    """
    for _, group in itertools.groupby(releases, key=lambda v: Version(v).release[:2]):
        series = list(group)
        if has(series[0], name) or has(series[-1], name):
            return next(version for version in series if has(version, name))
    return None


def module_reads_bare_model(version: str) -> bool:
    """Whether any entry point but `vllm serve` uses the model that is named without a flag."""
    tree = release_tree(version)
    paths = (
        p for p in tree.names if re.fullmatch(r"vllm/entrypoints/(?!cli/).*(?<!cli_args)\.py", p)
    )
    return any(b"model_tag" in tree.read(path) for path in paths)


def notices(version: str, name: str) -> list[str]:
    """Return the release's help texts and messages that deprecate the flag or variable."""
    tree, word = release_tree(version), as_name(name)
    mention = re.compile(rf"(?<![\w-])(--)?{word.replace('_', '[-_]')}(?![\w-])")
    sources = (tree.read(path) for path in sorted(filter(NOTICE_FILES.fullmatch, tree.names)))
    modules = (parse_source(source) for source in sources if mention.search(decode(source)))
    found = (" ".join(text.split()) for module in modules for text in _about(module, name, mention))
    return list(dict.fromkeys(text for text in found if ADVICE.search(text)))


def _about(module: ast.Module, name: str, mention: re.Pattern[str]) -> Iterator[str]:
    assignments = (node for node in ast.walk(module) if isinstance(node, ast.Assign))
    aliases = {
        ast.unparse(node.targets[0]): node.value.attr
        for node in assignments
        if isinstance(node.value, ast.Attribute)
    }
    for node in ast.walk(module):
        match node:
            case ast.Call(args=[ast.Constant(value=first), *_]) if first == name:
                yield from (text_in(word.value) for word in node.keywords if word.arg == "help")
            case ast.ClassDef():
                for field, after in itertools.pairwise(node.body):
                    if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                        if mention.fullmatch(ast.unparse(field.target)):
                            yield text_in(after)
            case ast.Assign(targets=[ast.Attribute(value=holder, attr=key)]):
                config = aliases.get(written := ast.unparse(holder), written).rpartition(".")[2]
                if (
                    config.endswith("_config")
                    and ast.unparse(node.value) == f"self.{as_name(name)}"
                ):
                    yield f"{MOVED} `{config}.{key}` instead."
            case ast.If(test=test) if mention.search(ast.unparse(test)):
                # What a branch for this option logs or raises, if it names the option.
                texts = map(text_in, node.body)
                yield from (text for text in texts if mention.search(text))


def text_in(node: ast.AST) -> str:
    texts = (n for n in ast.walk(node) if isinstance(n, ast.Constant) and isinstance(n.value, str))
    return " ".join(str(n.value) for n in sorted(texts, key=lambda n: (n.lineno, n.col_offset)))
