"""Read the worker's source, for the parts that a reproduction shows or takes along."""

import ast
import copy
import functools
import importlib.util
from pathlib import Path
from typing import Any

from vllm_compat.core import cache
from vllm_compat.inputs.trees import parse_source
from vllm_compat_worker.protocol import Call, Card

PACKAGE = "vllm_compat_worker"
DESCRIBER = f"{PACKAGE}.rehearsal.install"
SCRIPTING = f"{PACKAGE}.scripting"
# The modules whose public names a script may use.
OFFERED = (
    "machine",
    "rehearsal/start",
    "comparing",
    "scripting",
    "watchdog",
    "probes/*",
    "releases/engine_api",
    "serving/differences",
    "serving/exchanges",
    "weights/*",
)


class Tools:
    """The module through which a script imports the worker's names, and the files behind it."""

    def __init__(self, wanted: set[str], uses_vllm: bool, card: Card | None = None) -> None:
        homes = _homes()
        self.names = sorted(wanted & homes.keys())
        modules = {module for name in self.names for module in _with_imports(homes[name])}
        lines = [f"from {homes[name]} import {name}\n" for name in self.names]
        uses_vllm = uses_vllm or any("vllm" in _imports(module) for module in modules)
        if uses_vllm and not card:
            lines.insert(0, f"import {PACKAGE}.prepare\n")
            modules |= _with_imports(f"{PACKAGE}.prepare")
        elif card:
            describing = f"from {DESCRIBER} import describe_card\ndescribe_card({card!r})\n"
            sparing = f"from {SCRIPTING} import use_private_caches\nuse_private_caches()\n"
            lines.insert(0, sparing + describing)
            modules |= _with_imports(DESCRIBER) | _with_imports(SCRIPTING)
        self.source = "".join(lines)
        root = cache.worker_folder().parent
        self.files = {
            path.relative_to(root).as_posix(): path for path in map(_path, sorted(modules))
        }


def of_probe(call: Call[Any]) -> str:
    return _plain(_definitions(f"{PACKAGE}.probes.{call.module}")[call.function])


def definitions_of(wanted: set[str]) -> dict[str, str]:
    """The source of each of the worker's names among these, and of all that those use."""
    homes, found, pending = _homes(), dict[str, str](), sorted(wanted)
    while pending:
        if (name := pending.pop()) in homes and name not in found:
            found[name] = _plain(_definitions(homes[name])[name])
            pending += sorted(free_names(found[name]))
    return found


def free_names(code: str) -> set[str]:
    """The names that `code` uses and does not define."""
    used, defined = set[str](), set[str]()
    for node in ast.walk(parse_source(code)):
        if isinstance(node, ast.Name):
            (used if isinstance(node.ctx, ast.Load) else defined).add(node.id)
        elif isinstance(node, ast.FunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.alias):
            defined.add(node.asname or node.name)
    return used - defined


def _plain(node: ast.stmt) -> str:
    """A definition's source. A function loses its decorators, docstring and annotations."""
    if isinstance(node := copy.deepcopy(node), ast.FunctionDef):
        node.decorator_list, node.returns = [], None
        node.body = node.body[bool(ast.get_docstring(node)) :]
        for argument in node.args.args:
            argument.annotation = None
    return ast.unparse(node) + "\n"


@functools.cache
def _homes() -> dict[str, str]:
    """The module of each name on offer."""
    root = cache.worker_folder()
    paths = sorted(path for pattern in OFFERED for path in root.glob(f"{pattern}.py"))
    modules = [".".join(path.relative_to(root.parent).with_suffix("").parts) for path in paths]
    return {name: module for module in modules for name in _definitions(module)}


def _definitions(module: str) -> dict[str, ast.stmt]:
    found: dict[str, ast.stmt] = {}
    for node in _tree(module).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign):
            found[ast.unparse(node.targets[0])] = node
    return found


@functools.cache
def _with_imports(module: str) -> set[str]:
    """The module, and every module and package of the worker that importing it may reach."""
    found, pending = set(), [module]
    while pending:
        name = pending.pop()
        if name.startswith(PACKAGE) and name not in found and _path(name).exists():
            found.add(name)
            pending += [*_imports(name), name.rpartition(".")[0]]
    return found


@functools.cache
def _imports(module: str) -> set[str]:
    names = set[str]()
    for node in ast.walk(_tree(module)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            written = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(written, module.rpartition(".")[0])
            names.update([base, *(f"{base}.{alias.name}" for alias in node.names)])
    return names


@functools.cache
def _tree(module: str) -> ast.Module:
    return parse_source(_path(module).read_bytes())


@functools.cache
def _path(module: str) -> Path:
    path = cache.worker_folder().parent.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
