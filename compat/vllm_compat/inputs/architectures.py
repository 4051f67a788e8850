"""The model classes that transformers and vLLM have, read without installing either."""

import ast
import functools
import re
from collections.abc import Sequence

from packaging.version import Version

from vllm_compat.core.errors import HarnessError, UsageError, suggesting
from vllm_compat.runtime.index import projects, selection
from vllm_compat.runtime.index.wheels import RemoteWheel
from .history import names_read_by
from .trees import SourceTree, installed_tree, parse_source, release_tree

CLASS_TABLES = "transformers/models/auto/modeling_auto.py"
MODELS = "vllm/model_executor/models"
REGISTRIES = (
    f"{MODELS}/registry.py",
    f"{MODELS}/__init__.py",
    "vllm/model_executor/model_loader.py",
)
CLASSIFIER = "ForSequenceClassification"
CONVERTER = re.compile(rb"def as_(seq_cls|classification)_model\b")
# Draft models run only beside another, and no checkpoint names the fallback's own classes.
NOT_SERVED = re.compile(r"SPECULATIVE|^Transformers")


def is_pattern(architecture: str) -> bool:
    return "*" in architecture


def check_name(architecture: str, specs: Sequence[str] = (), python: str | None = None) -> None:
    """Refuse a misspelt name at once, before gigabytes are installed for it.

    It may be transformers', or that of the vLLM of `python`, or else of the newest or one in `specs`.
    """
    if not architecture.replace("*", "_").isidentifier():
        raise UsageError(
            f"'arch:{architecture}' must name a class, as 'arch:Qwen2ForCausalLM' does."
        )
    if is_pattern(architecture):
        return
    try:
        known = _transformers_classes()
        if architecture not in known:
            known |= set(of_release(selection.select("vllm", ["latest"])[0], python))
        if architecture not in known and not python:
            chosen = reversed(selection.select("vllm", specs))
            if any(architecture in of_release(version) for version in chosen):
                return
    except HarnessError:
        return  # Without an index, each environment answers for itself.
    if architecture not in known:
        problem = f"Neither transformers nor this vLLM has an architecture {architecture!r}"
        raise suggesting(problem, architecture, known)


def has(version: str, name: str) -> bool:
    """Return whether the release registers the architecture, or converts another into it."""
    if name in names_read_by(registered, version):
        return True
    return name.endswith(CLASSIFIER) and name in of_release(version)


def of_release(version: str, python: str | None = None) -> list[str]:
    """Return the architectures that the release serves, with the classifiers that it converts."""
    tree = installed_tree(python) if python else release_tree(version)
    names = registered(tree, NOT_SERVED)
    adapters = f"{MODELS}/adapters.py"
    if adapters in tree.names and CONVERTER.search(tree.read(adapters)):
        names |= {re.sub(r"ForCausalLM$", CLASSIFIER, n) for n in names} & _transformers_classes()
    return sorted(names)


def registered(tree: SourceTree, left_out: re.Pattern[str] | None = None) -> set[str]:
    """Return the architectures in the release's model registry."""
    tables = (
        (ast.unparse(statement).partition("=")[0], statement.value)
        for path in [p for p in REGISTRIES if p in tree.names]
        for statement in parse_source(tree.read(path)).body
        if isinstance(statement, ast.Assign | ast.AnnAssign)
        and isinstance(statement.value, ast.Dict)
    )
    return {
        key.value
        for title, table in tables
        for key, place in zip(table.keys, table.values, strict=True)
        if isinstance(key, ast.Constant) and isinstance(key.value, str)
        if isinstance(place, ast.Tuple | ast.Name) and "MODEL" in title
        if not (left_out and any(map(left_out.search, (title, key.value))))
    }


def _transformers_classes() -> frozenset[str]:
    # Classes are dropped at major releases, so the last of the series before counts too.
    (newest,) = selection.select("transformers", ["latest"])
    earlier = selection.select("transformers", [f"<{Version(newest).major}"])[-1]
    wheels = (projects.release("transformers", v).wheels[0] for v in (newest, earlier))
    return frozenset().union(*map(_classes, wheels))


@functools.cache
def _classes(file: projects.IndexFile) -> set[str]:
    wheel = RemoteWheel(file)
    if CLASS_TABLES not in wheel.names:
        raise HarnessError(f"transformers {file.version} has no {CLASS_TABLES}.")
    return set(re.findall(r'"([A-Z]\w+)"', wheel.read(CLASS_TABLES).decode()))
