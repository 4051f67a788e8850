"""A tool that merges a LoRA adapter into a model, as the user named it."""

import re
from dataclasses import dataclass

from packaging.utils import canonicalize_name

from vllm_compat.core.errors import UsageError, suggesting
from vllm_compat.core.files import decode
from vllm_compat.runtime.index import projects, selection
from .trees import IndexTree, pick_wheel

LLAMAFACTORY = re.compile(r"(?i)(llama[-_]?factory)\s*(?:==\s*([^:]+?))?\s*:\s*([\w.-]+)")
TEMPLATE_TABLE = "llamafactory/data/template.py"


@dataclass(frozen=True)
class Exporter:
    source: str
    requirement: str
    published: str | None = None
    template: str | None = None  # LLaMA-Factory's name for it.


PEFT = Exporter("peft", "peft")


def names_exporter(source: str) -> bool:
    return bool(LLAMAFACTORY.fullmatch(source))


def find_exporter(source: str) -> Exporter:
    if canonicalize_name(source) == PEFT.source:
        return PEFT
    if not (named := LLAMAFACTORY.fullmatch(source)):
        raise UsageError(
            f"The export {source!r} must be peft, or have the form llamafactory==0.9.0:glm4."
        )
    version = selection.select("llamafactory", [named[2] or "latest"])[-1]
    release = projects.release("llamafactory", version)
    tree = IndexTree(pick_wheel(release))
    if TEMPLATE_TABLE not in tree.names:
        raise UsageError(f"llamafactory {version} is too old to export with; use 0.8.0 or later.")
    templates = re.findall(r'\bname="([\w.-]+)"', decode(tree.read(TEMPLATE_TABLE)))
    if named[3] not in templates:
        raise suggesting(
            f"llamafactory {version} has no template {named[3]!r}", named[3], templates
        )
    published = release.uploaded.isoformat() if release.uploaded else None
    return Exporter(source, f"llamafactory=={version}", published, named[3])
