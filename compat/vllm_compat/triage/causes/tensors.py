"""A tensor that the release has no place for. Its name shows what saved it."""

import re

from vllm_compat.checks.model.checkpoint.renames import WRAPPERS
from vllm_compat.checks.model.checkpoint.tensor_causes import QUANTIZED
from vllm_compat_worker.weights.names import LORA
from .. import source_search, sources
from ..answer import Answer, Fix
from ..case import Case
from ..reading.tracebacks import Failure
from ..sentences import Text, sentence

MODEL_FILE = re.compile(r"vllm/(?:model_executor/)?models/(?!utils|interfaces|adapters)[\w/]+\.py")
TENSOR = re.compile(
    r"""(?:^|named )['"](?P<quoted>[\w.]{3,200})['"]|^(?P<bare>\w+\.[\w.]{3,200}) is """
)
LOADERS = re.compile(r"load_weights|_load_(?:module|param)|weight_loader")
OF_BITSANDBYTES = re.compile(r"\.(?:absmax|quant_map|quant_state|nested_\w+|SCB|weight_format)\b")
HEAD = re.compile(r"(?:score|v_head|value_head|classifier)\b")
MAPPER = re.compile(r"(?s)orig_to_new_(?:prefix|substr) ?= ?\{(.*?)\}")
RULE = re.compile(r'((?:\s*#[^\n]*\n)*)\s*"([\w.]+)":\s*(?:"([\w.]*)"|None)')
# By a name's start in a checkpoint: what it becomes, and the comment above the rule.
Rules = dict[str, tuple[str, str]]


def answer(case: Case, failure: Failure) -> Answer | None:
    in_loader = any(LOADERS.fullmatch(frame.function) for frame in failure.within("vllm"))
    if not (failure.error and (found := TENSOR.search(failure.error.message))):
        by_name = re.search(r"(?i)bnb|bitsandbytes", " ".join(case.report.models))
        if in_loader and by_name and "quantization" not in case.report.options:
            case.account.lead(sentence("named-as-bitsandbytes") + sentence("load-as-bitsandbytes"))
        return None
    name = found["quoted"] or found["bare"]
    is_of_adapter = "LoRA" in failure.error.message and name.startswith("base_model.")
    is_bare = not failure.frames and case.report.names_vllm and ("." in name or "named" in found[0])
    if not (in_loader or is_of_adapter or is_bare):
        return None
    if renamed := _renamed_later(case, failure, name):
        return renamed
    if not (shown := _of_adapter(name) if is_of_adapter else _of_checkpoint(case, name)):
        return None
    result = Answer("explained", shown[0], "checkpoint", failure, Fix(shown[1]))
    result.evidence = "The tensor's name was read."
    return case.explained(result, "load.crash", name)


def _of_adapter(name: str) -> tuple[Text, Text] | None:
    if "magnitude" in name:
        return sentence("adapter-is-dora", name=name), sentence("merge-adapter")
    if LORA.fullmatch(name):
        return None
    return sentence("adapter-holds-whole", name=name), sentence("merge-adapter")


def _of_checkpoint(case: Case, name: str) -> tuple[Text, Text] | None:
    parts = name.split(".")
    if OF_BITSANDBYTES.search(name) and case.report.options.get("quantization") != "bitsandbytes":
        return sentence("saved-by-bitsandbytes", name=name), sentence("load-as-bitsandbytes")
    if LORA.fullmatch(name) or {"base_layer", "base_model"} & {*parts}:
        return sentence("never-merged", name=name), sentence("merge-and-unload")
    if part := next((p for p in parts if p in WRAPPERS and p != "language_model"), None):
        cause = sentence("saved-in-wrapper", name=name, who=WRAPPERS[part])
        return cause, sentence("save-without-part", part=part)
    if HEAD.match(name):
        return sentence("has-further-head", name=name), sentence("serve-as-classifier")
    if QUANTIZED.search(name):
        case.account.lead(sentence("layer-is-quantized", name=name))
    return None


def _renamed_later(case: Case, failure: Failure, tensor: str) -> Answer | None:
    files = (frame.file for frame in failure.frames if frame.function == "load_weights")
    path = next(filter(MODEL_FILE.fullmatch, files), None)
    if not (path and (release := case.releases.known("vllm"))):
        return None
    known = _rules(release, path)

    def look(version: str, file: str) -> tuple[str, Rules] | None:
        rules = _rules(version, file)
        new = (start for start in rules if start not in known and _fits(start, tensor))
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
