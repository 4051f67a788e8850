"""A tensor whose name a release does not know, and that a later one renames."""

import re

from .. import source_search, sources
from ..answer import Answer, Fix
from ..case import Case
from ..reading.tracebacks import Failure
from ..sentences import sentence

MODEL_FILE = re.compile(r"vllm/(?:model_executor/)?models/(?!utils|interfaces|adapters)[\w/]+\.py")
TENSOR = re.compile(r"""(?:^|named )['"]([\w.]{3,200})['"]""")
MAPPER = re.compile(r"(?s)orig_to_new_(?:prefix|substr) ?= ?\{(.*?)\}")
RULE = re.compile(r'((?:\s*#[^\n]*\n)*)\s*"([\w.]+)":\s*(?:"([\w.]*)"|None)')
# By a name's start in a checkpoint: what it becomes, and the comment above the rule.
Rules = dict[str, tuple[str, str]]


def answer(case: Case, failure: Failure) -> Answer | None:
    tensor = TENSOR.search(failure.error.message) if failure.error else None
    files = (frame.file for frame in failure.frames if frame.function == "load_weights")
    path = next(filter(MODEL_FILE.fullmatch, files), None)
    if not (tensor and path and (release := case.releases.known("vllm"))):
        return None
    known = _rules(release, path)

    def look(version: str, file: str) -> tuple[str, Rules] | None:
        rules = _rules(version, file)
        new = (start for start in rules if start not in known and _fits(start, tensor[1]))
        return next(((start, rules) for start in new), None)

    mapping = source_search.trace("vllm", [path], look)
    if not (first := mapping.first_after(release)):
        return None
    start, rules = mapping.found[first]
    target, comment = rules[start]
    cause = sentence("unmapped-tensors", prefix=start, release=release)
    if comment:
        cause += sentence("source-comment", comment=comment)
    change = sentence("upgrade-for-mapping", first=first)
    if old := next((prefix for prefix, (to, _) in known.items() if to == target), None):
        change += sentence("save-under-old-names", old=old, prefix=start)
    result = Answer("explained", cause, "checkpoint", failure, Fix(change))
    result.evidence = f"The name mappings in {path} were read in every release."
    result.affected = f"vLLM before {first}"
    return case.explained(result, "load.crash", (path, start))


def _rules(release: str, path: str) -> Rules:
    rules: Rules = {}
    for body in MAPPER.findall(sources.text("vllm", release, path)):
        comment = ""
        for above, start, target in RULE.findall(body):
            comment = " ".join(above.replace("#", " ").split()).rstrip(".") or comment
            rules.setdefault(start, (target, comment))
    return rules


def _fits(start: str, tensor: str) -> bool:
    """Return whether the tensor begins so, apart from what the outer modules have taken off."""
    parts = start.rstrip(".").split(".")
    endings = {".".join(parts[at:]) + "." for at in range(len(parts))} - {"model."}
    return any(f"{tensor}.".startswith(ending) for ending in endings)
