"""The server flags and variables that each release has, and what it says of them.

This reads sources, and installs nothing. It dates a name and finds advice; whether a release takes a
flag is for its own parser to say.
"""

import ast
import itertools
import re
from collections.abc import Iterable, Iterator

from vllm_compat.core.files import decode
from .history import names_read_by, releases_with
from .trees import SourceTree, parse_source, release_tree

FLAG_FILES = re.compile(
    r"vllm/(engine/arg_utils|entrypoints/(openai|common|launchers)/cli_args)\.py"
)
NOTICE_FILES = re.compile(rf"{FLAG_FILES.pattern}|vllm/(envs|config(/\w+)?)\.py")
VARIABLE_FILE = "vllm/envs.py"
# Before the server's flags had a file of their own, they lay beside its routes.
FIRST_FLAG_FILE = "vllm/entrypoints/openai/api_server.py"
SERVE_COMMANDS = ("vllm/entrypoints/cli/serve.py", "vllm/scripts.py")
# Its parser may give each switch a second flag that means the opposite.
PARSER_FILE = "vllm/utils/argparse_utils.py"
# It also turns some short flags into others before it parses them.
REWRITTEN = re.compile(rb'arg == "(-[A-Za-z]+)"')
OPPOSITES = {"enable": "disable", "disable": "enable"}
VARIABLE = re.compile(r"""['"](VLLM_\w+)['"]""")
ADVICE = re.compile(r"(?i)deprecat|instead|replace|removed|no longer")
MOVED = "Its value goes to"


def as_flag(name: str) -> str:
    return "--" + name.lstrip("-").replace("_", "-")


def as_name(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def names_in(version: str) -> frozenset[str]:
    """Return the release's flags, without their `--no-` forms, and its variables."""
    return names_read_by(flags_in, version) | names_read_by(variables_in, version)


def flags_in(tree: SourceTree) -> Iterator[str]:
    """Yield the flags that the server declares, without their `--no-` forms."""
    has_opposites = PARSER_FILE in tree.names and b'"--disable-"' in tree.read(PARSER_FILE)
    for flag, is_switch in _declared(tree):
        yield flag
        prefix, _, rest = flag.removeprefix("--").partition("-")
        if has_opposites and prefix in OPPOSITES and is_switch:
            yield f"--{OPPOSITES[prefix]}-{rest}"
    if PARSER_FILE in tree.names:
        yield from map(bytes.decode, REWRITTEN.findall(tree.read(PARSER_FILE)))


def _declared(tree: SourceTree) -> Iterator[tuple[str, bool]]:
    """Yield each flag, and whether it may be a switch that goes both ways."""
    paths = [path for path in tree.names if FLAG_FILES.fullmatch(path)]
    paths += [FIRST_FLAG_FILE] * (not any(path.endswith("cli_args.py") for path in paths))
    for path in [path for path in (*paths, *SERVE_COMMANDS) if path in tree.names]:
        for node in ast.walk(parse_source(tree.read(path))):
            match node:
                case ast.Call(func=ast.Attribute(attr="add_argument", value=parser)):
                    if path == SERVE_COMMANDS[1] and "serve" not in ast.unparse(parser):
                        continue  # That file has the other commands too.
                    actions = (ast.unparse(k.value) for k in node.keywords if k.arg == "action")
                    is_switch = not any("store_" in action for action in actions)
                    yield from ((flag, is_switch) for flag in _flags_among(node.args))
                case ast.For() if "add_argument(" in ast.unparse(node):
                    yield from ((flag, False) for flag in _flags_among(ast.walk(node.iter)))
                case ast.ClassDef() if path.endswith("cli_args.py"):  # Each field becomes a flag.
                    for field in (n for n in node.body if isinstance(n, ast.AnnAssign)):
                        flag = as_flag(ast.unparse(field.target))
                        yield flag, "bool" in ast.unparse(field.annotation)


def _flags_among(nodes: Iterable[ast.AST]) -> list[str]:
    words = (str(node.value) for node in nodes if isinstance(node, ast.Constant))
    return [word.replace("_", "-") for word in words if re.fullmatch(r"--?[a-zA-Z][\w-]*", word)]


def variables_in(tree: SourceTree) -> set[str]:
    is_listed = VARIABLE_FILE in tree.names
    return set(VARIABLE.findall(decode(tree.read(VARIABLE_FILE))) if is_listed else ())


def has(version: str, name: str) -> bool:
    """Return whether the release has the flag or variable."""
    names = names_read_by(flags_in if name.startswith("-") else variables_in, version)
    return name in names or name.replace("--no-", "--", 1) in names


def last_before(version: str, name: str) -> str | None:
    return releases_with(name, has).last_before(version)


def first_after(version: str, name: str) -> str | None:
    return releases_with(name, has).first_after(version)


def unread_variable(version: str, name: str) -> tuple[str | None, str | None]:
    """Return a sentence on a variable that this release does not read, and the last release that did.

    There is no sentence for one that no release reads, since that is the user's own.
    """
    if last := last_before(version, name):
        return no_longer_read(name, last), last
    first = first_after(version, name)
    return first and f"{name} is not read yet; the first release that reads it is {first}.", None


def no_longer_read(name: str, last: str) -> str:
    return f"{name} is no longer read; the last release that reads it is {last}."


def module_reads_bare_model(version: str) -> bool:
    """Return whether any entry point but `vllm serve` uses the model that is named without a flag."""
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
                config = aliases.get(code := ast.unparse(holder), code).rpartition(".")[2]
                is_copied = ast.unparse(node.value) == f"self.{as_name(name)}"
                if is_copied and config.endswith("_config"):
                    yield f"{MOVED} `{config}.{key}` instead."
            case ast.If(test=test) if mention.search(ast.unparse(test)):
                # What a branch for this option logs or raises, if it names the option.
                texts = map(text_in, node.body)
                yield from (text for text in texts if mention.search(text))


def text_in(node: ast.AST) -> str:
    strings = (
        n for n in ast.walk(node) if isinstance(n, ast.Constant) and isinstance(n.value, str)
    )
    return " ".join(str(n.value) for n in sorted(strings, key=lambda n: (n.lineno, n.col_offset)))
