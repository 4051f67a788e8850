"""Model types and their classes, from the tables in transformers' wheel."""

import functools
import re

from vllm_compat.inputs.architectures import CLASS_TABLES
from . import sources
from .reading.names import squeezed

TABLE = re.compile(r"(?ms)^MODEL_(?:FOR_)?(\w*?)_?MAPPING_NAMES = (.*?)^\)")
ROW = re.compile(r'\(\s*"([\w-]+)",\s*\(?\s*"(\w+)"')
# The table to look in for each kind of model, best first.
TABLES = {
    "generate": ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"),
    "classify": ("SEQUENCE_CLASSIFICATION",),
    "embed": ("",),
}


@functools.cache
def tables(version: str) -> dict[str, dict[str, str]]:
    text = sources.text("transformers", version, CLASS_TABLES)
    return {name: dict(ROW.findall(body)) for name, body in TABLE.findall(text)}


def has(version: str, model_type: str) -> bool:
    """Return whether this transformers has the model type, which is spelt with underscores."""
    known = (name for table in tables(version).values() for name in table)
    return any(name.replace("-", "_") == model_type for name in known)


def newest() -> str:
    return sources.current("transformers")[-1]


def type_in(name: str) -> str | None:
    """Return the model type that a name such as Meta-Llama-3-8B or qwen2.5-vl-7b has in it."""
    known = {
        squeezed(kind): kind
        for tail in TABLES["generate"]
        for kind in tables(newest()).get(tail, ())
    }
    for part in reversed(name.lower().replace("\\", "/").split("/")):
        words = re.findall("[a-z0-9]+", part)[:12]
        runs = [
            "".join(words[start:end])
            for start in range(len(words))
            for end in range(len(words), start, -1)
        ]
        # The last family named is the one that a distilled model is built on.
        runs = runs[::-1] if "distill" in words else runs
        for run in (*runs, *(word.rstrip("0123456789") for word in words)):
            # /opt is a folder, and opt-125m a model.
            if run in known and (len(run) > 3 or words[1:]):
                return known[run]
    return None


def architecture(model_type: str, kind: str) -> str | None:
    return next(iter(classes(model_type, kind)), None)


def classes(model_type: str, kind: str = "generate") -> list[str]:
    """Return the classes of that kind for this type, of which a checkpoint names one."""
    found = (tables(newest()).get(table, {}).get(model_type) for table in TABLES[kind])
    return list(dict.fromkeys(filter(None, found)))
