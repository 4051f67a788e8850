"""A chat template as the user named it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_compat.core.errors import UsageError
from vllm_compat.core.files import missing_path, read_json_object, read_text
from .exporters import Exporter, find_exporter, names_exporter
from .model_lookup import locate
from .models import TEMPLATE_FILES, Model

FILE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".json", ".txt", ".tmpl")
MAX_TEMPLATE_CHARACTERS = 1_000_000


@dataclass(frozen=True, eq=False)
class Template:
    source: str
    # By name, because a tokenizer may have a second template for requests with tools.
    variants: dict[str, str]
    # The model that it came with, whose tokenizer allows further checks.
    model: Model | None = None
    # The tool that writes it, in which case it has no text until that has run.
    exporter: Exporter | None = None

    def text_for(self, request: dict[str, Any]) -> str | None:
        return choose_variant(self.variants, request)


def choose_variant(variants: dict[str, str], request: dict[str, Any]) -> str | None:
    if request.get("tools") is not None and "tool_use" in variants:
        return variants["tool_use"]
    return variants.get("default")


def find_template(source: str, relative_to: Path) -> Template:
    if names_exporter(source):
        return Template(source, {}, exporter=find_exporter(source))
    path = relative_to / os.path.expanduser(source)
    if os.path.isfile(path):
        return Template(source, read_variants(path))
    if path.suffix.lower() in FILE_SUFFIXES and not os.path.isdir(path):
        raise missing_path("template", path)
    return template_of(locate(source, relative_to, "template"))


def template_of(model: Model) -> Template:
    """Return the template that transformers would take from the model's files."""
    found = templates_in(model.folder) if model.folder else {}
    return Template(model.source, next(iter(found.values()), {}), model)


def templates_in(folder: Path) -> dict[str, dict[str, str]]:
    """Return the templates that a model's folder holds, by file."""
    names = (name for name in TEMPLATE_FILES if (folder / name).is_file())
    return {name: variants for name in names if (variants := read_variants(folder / name))}


def read_variants(path: Path) -> dict[str, str]:
    if path.suffix.lower() == ".json":
        value = read_json_object(path, "template").get("chat_template")
    else:
        value = read_text(path, "template")
    try:
        variants = as_variants(value)
    except (TypeError, KeyError):
        raise UsageError(
            f"{path}: 'chat_template' must be text or a list of named templates."
        ) from None
    if any(len(text) > MAX_TEMPLATE_CHARACTERS for text in variants.values()):
        raise UsageError(
            f"The template {str(path)!r} is over {MAX_TEMPLATE_CHARACTERS:,} characters."
        )
    return variants


def as_variants(value: Any) -> dict[str, str]:
    if value is None or isinstance(value, str):
        value = {"default": value or ""}
    elif not isinstance(value, dict):
        value = {entry["name"]: entry["template"] for entry in value}
    return {name: text for name, text in value.items() if str.strip(name) and str.strip(text)}
