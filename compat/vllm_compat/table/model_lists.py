"""Record the hub ids that a release names: in its registry of examples, its docs and its recipes."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import yaml

from vllm_compat.inputs.trees import parse_source
from vllm_compat.runtime.index.source_packages import source_files
from .records import ARCHITECTURE, Listing, Table

REGISTRY = "tests/models/registry.py"
TOOL_GUIDE = "docs/features/tool_calling.md"
# The docs' tables by hardware are left out, since they put some models under wrong architectures.
FILES = rf"/({REGISTRY}|{TOOL_GUIDE}|docs/(source/)?models/(supported|pooling)_models.*\.md|recipes/models/.*\.yaml)$"
HUB_ID = re.compile(r"[\w-][\w.-]*/[\w.-]+")
# These name a model whose own config has another architecture.
OF_ANOTHER_MODEL = re.compile("SPECULATIVE|TRANSFORMERS|FALLBACK")
PARSER_FLAGS = {"tool_parser": "--tool-call-parser", "reasoning_parser": "--reasoning-parser"}


def record(table: Table, release: str) -> None:
    """Add the release's models. What it says of an id replaces what earlier releases said."""
    files, known = source_files(release, FILES), table.names_of(ARCHITECTURE, release)
    for model, parser in in_tool_guide(files.pop(TOOL_GUIDE, "")):
        table.models[model] = replace(table.models.get(model, Listing()), tool_parser=parser)
    docs = (text for path, text in files.items() if path.endswith(".md"))
    # The registry comes last, since vLLM's own tests load those.
    for pairs in (in_tables("\n".join(docs), known), in_registry(files.get(REGISTRY, ""))):
        found: dict[str, set[str]] = {}
        for model, architecture in pairs:
            if HUB_ID.fullmatch(model) and architecture in known:
                found.setdefault(model, set()).add(architecture)
        for model, names in found.items():
            listing = table.models.get(model, Listing())
            table.models[model] = replace(listing, architectures=tuple(sorted(names)))
    for text in (text for path, text in files.items() if path.endswith(".yaml")):
        for model, facts in in_recipe(yaml.safe_load(text)):
            table.models[model] = replace(table.models.get(model, Listing()), **facts)


def in_registry(source: str) -> Iterator[tuple[str, str]]:
    """Yield each example model with its architecture."""
    for statement in parse_source(source).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=title)], value=ast.Dict() as examples):
                if not OF_ANOTHER_MODEL.search(title):
                    for key, call in zip(examples.keys, examples.values, strict=True):
                        if isinstance(key, ast.Constant) and isinstance(call, ast.Call):
                            yield from ((model, str(key.value)) for model in _examples(call))


def _examples(call: ast.Call) -> list[str]:
    given = {word.arg: word.value for word in call.keywords}
    if "hf_overrides" in given and "architectures" in ast.unparse(given["hf_overrides"]):
        return []
    places = [*call.args[:2], *(given[key] for key in ("default", "extras") if key in given)]
    nodes = (node for place in places for node in ast.walk(place))
    return [str(node.value) for node in nodes if isinstance(node, ast.Constant)]


def in_tables(markdown: str, architectures: set[str]) -> Iterator[tuple[str, str]]:
    """Yield the models of each row that has exactly one architecture, with it."""
    for row in re.findall(r"(?m)^\|.*", markdown):
        quoted = re.findall(r"`([^`]+)`", row)
        if len(named := architectures.intersection(quoted)) == 1 and "see note" not in row:
            (architecture,) = named
            yield from ((model, architecture) for model in quoted)


def in_tool_guide(markdown: str) -> Iterator[tuple[str, str]]:
    """Yield each listed model, with the first parser that its section names after it."""
    for section in re.split(r"(?m)^#+ ", markdown):
        for found in re.finditer(rf"(?m)^[*-] `({HUB_ID.pattern})", section):
            if parser := re.search(r"--tool-call-parser[ =]([\w-]+)", section[found.end() :]):
                yield found[1].rstrip("-"), parser[1]


def in_recipe(recipe: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each model of a recipe, with the fields of its `Listing`."""
    model, features = recipe["model"], (recipe.get("features") or {}).values()
    parts = [model.get("base_args"), *(feature.get("args") for feature in features)]
    command = " ".join(str(word) for part in parts for word in part or ())
    facts = {
        field: found[1]
        for field, flag in PARSER_FLAGS.items()
        if (found := re.search(rf"{flag}[ =]([\w.-]+)", command))
    }
    for own in [model, *(model | variant for variant in (recipe.get("variants") or {}).values())]:
        if HUB_ID.fullmatch(name := str(own["model_id"])):
            least = re.fullmatch(r"\d[\d.]*", str(own.get("min_vllm_version")))
            yield name, {**facts, "least_release": least[0] if least else ""}
