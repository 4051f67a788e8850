"""What the releases themselves show of a name that is gone: a notice, or a new home."""

import ast
import functools
import itertools
import re
from collections.abc import Collection, Iterator

from packaging.version import Version

from vllm_compat.core import cache
from vllm_compat.core.files import decode, digest
from vllm_compat.runtime.index import selection
from . import server_options
from .history import searched
from .server_options import text_in
from .trees import parse_source, release_tree

PROTOCOL = "vllm.entrypoints.openai.protocol"
POINTING = re.compile(
    r"(?i)\b(?:use|using|pass|(?:replaced?|superseded) (?:this \w+ )?(?:with|by)"
    r"|(?:renamed|moved) to|in favou?r of)\b(.{0,160})"
)
IDENTIFIER = re.compile(r"(?:--)?[A-Za-z_][\w-]*(?:\.[A-Za-z_]\w*)*")
DEFINITION = re.compile(rb"(?m)^(?:(?:class|def|async def) (\w+)|(\w+)(?::| =))")
CODE_LIKE = re.compile(r"_|^--|\w\.\w|[a-z][A-Z]")


def defines(source: bytes, name: str) -> bool:
    return name.encode() in source and name.encode() in _defined_in(source)


def _defined_in(source: bytes) -> set[bytes]:
    return {called or assigned for called, assigned in DEFINITION.findall(source)}


def newest_homes(name: str) -> list[str]:
    """Return the files of the newest release that define `name` at their top."""
    return _newest_definitions().get(name, [])


@functools.cache
def _newest_definitions() -> dict[str, list[str]]:
    (newest,) = selection.select("vllm", ["latest"])
    homes: dict[str, list[str]] | None = cache.load("sources", key := f"definitions-{newest}")
    if homes is None:
        tree, homes = release_tree(newest), {}
        for path in (path for path in tree.names if path.endswith(".py")):
            for name in _defined_in(tree.read(path)):
                homes.setdefault(name.decode(), []).append(path)
        cache.store("sources", key, homes)
    return homes


@functools.cache
def advised_for(module: str, name: str) -> list[str]:
    """Return what the last release whose `module` mentions `name` says to use in its place.

    They may have gone in their turn, so look each up in the release at hand.
    """
    releases = searched("vllm")
    key = f"advice-{digest(module, name, releases[-1], cache.harness_digest())}"
    found: list[str] | None = cache.load("sources", key)
    if found is None:
        advised = (new for text in _last_notices(releases, module, name) for new in names_in(text))
        found = list(dict.fromkeys(new for new in advised if new != name))
        cache.store("sources", key, found)
    return found


def field_successor(name: str, declared: Collection[str]) -> str | None:
    """Return the declared field that the last notice names, with the key that the name ends in."""
    advised = [*advised_for(PROTOCOL, name), name.partition("_")[0]]
    homes = [new for new in advised if new in declared][:1]
    keys = (key for key in advised if name.endswith(f"_{key}"))
    return ".".join([*homes, *keys][:2]) if homes else None


def _last_notices(releases: list[str], module: str, name: str) -> list[str]:
    mention, stem = re.compile(rf"(?<![\w-]){re.escape(name)}\b"), module.replace(".", "/")
    for _, series in itertools.groupby(reversed(releases), key=lambda v: Version(v).release[:2]):
        tree = release_tree(version := next(series))
        paths = [path for path in (f"{stem}.py", f"{stem}/__init__.py") if path in tree.names]
        if paths and mention.search(decode(source := tree.read(paths[0]), "replace")):
            if texts := list(_notices(parse_source(source), name, mention)):
                return texts
            # An engine's argument is also a flag, whose notice may lie with the configs.
            if server_options.has(version, flag := server_options.as_flag(name)):
                return server_options.notices(version, flag)
            if re.search(rf"(?m)^\s*(?:class |def )?{re.escape(name)} ?[:=(]".encode(), source):
                return []
    return []


def _notices(module: ast.Module, name: str, mention: re.Pattern[str]) -> Iterator[str]:
    for node in ast.walk(module):
        texts = []
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            texts = [*map(text_in, node.decorator_list), ast.get_docstring(node) or ""]
        elif isinstance(node, ast.Call) and mention.search(text := text_in(node)):
            texts = [text]
        yield from (" ".join(text.split()) for text in texts if server_options.ADVICE.search(text))


def names_in(notice: str) -> Iterator[str]:
    for advice in POINTING.findall(notice):
        for found in IDENTIFIER.finditer(re.split(r"\. |\binstead\b", advice)[0]):
            if CODE_LIKE.search(found[0]) or advice[found.start() - 1] in "`'\"":
                yield server_options.as_name(found[0])
