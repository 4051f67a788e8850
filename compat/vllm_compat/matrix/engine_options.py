"""Refuse an engine option that no release of the run has, before any is installed."""

import ast
import contextlib
from collections.abc import Collection, Iterator

from vllm_compat.core.errors import HarnessError, suggesting
from vllm_compat.inputs.trees import installed_tree, parse_source, release_tree
from .cells import Cell

# `vllm.LLM` takes its own parameters, and passes the rest on as the fields of `EngineArgs`.
DECLARED_IN = {"vllm/engine/arg_utils.py": "EngineArgs", "vllm/entrypoints/llm.py": "LLM"}


def refuse_unknown(cells: Collection[Cell]) -> None:
    """Raise `UsageError` for such an option. A deployment's are left to its `serve` cell."""
    models = [cell.model for cell in cells if cell.model and not cell.deployment]
    given, known = {name for model in models for name in model.options}, set[str]()
    releases = dict.fromkeys((cell.environment.vllm, cell.environment.python) for cell in cells)
    # Where a source cannot be read, each environment answers for itself.
    with contextlib.suppress(HarnessError):
        for version, python in reversed(releases):
            if not given <= known:
                known.update(_options_of(version, python))
        for name in sorted(given - known):
            raise suggesting(f"No vLLM release in this run has the option {name!r}", name, known)


def _options_of(version: str, python: str | None) -> Iterator[str]:
    tree = installed_tree(python) if python else release_tree(version)
    for path, name in DECLARED_IN.items():
        body = parse_source(tree.read(path)).body if path in tree.names else []
        classes = [node for node in body if isinstance(node, ast.ClassDef) and node.name == name]
        if not classes or (name == "EngineArgs" and classes[0].bases):
            raise HarnessError(f"{path} of vLLM {version} does not declare all of {name}.")
        for member in classes[0].body:
            match member:
                case ast.AnnAssign(target=ast.Name(id=field)):
                    yield field
                case ast.FunctionDef(name="__init__", args=parameters):
                    yield from (arg.arg for arg in (*parameters.args[1:], *parameters.kwonlyargs))
