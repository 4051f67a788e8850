"""Work with tensor names."""

from __future__ import annotations

import re
from collections.abc import Iterable

Rule = tuple[str, str]  # A regular expression, and the text to put in its place.
# PEFT keeps the adapter's own name in a model's state, and leaves it out of an adapter's file.
LORA = re.compile(r"(?P<module>.+)\.lora_(embedding_)?(?P<half>[AB])(\.(?!weight$)\w+)?(\.weight)?")


def renamed(name: str, rules: Iterable[Rule]) -> str:
    for expression, text in rules:
        name = re.sub(expression, text.replace("\\", r"\\"), name)
    return name


def pattern(name: str) -> str:
    """The same for one tensor of every layer."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "N", name)


def lora_pairs(names: Iterable[str]) -> dict[str, dict[str, str]]:
    """For each module that has LoRA tensors, the names of its "A" and "B"."""
    pairs: dict[str, dict[str, str]] = {}
    for match in filter(None, map(LORA.fullmatch, names)):
        if not match[0].endswith(".bias"):
            pairs.setdefault(match["module"], {})[match["half"]] = match[0]
    return pairs
