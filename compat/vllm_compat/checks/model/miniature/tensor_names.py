"""Give a miniature the checkpoint's own tensor names, so that it has the checkpoint's faults."""

import collections
import math
import re
from typing import Any

from vllm_compat.inputs.weights import Shapes, Weights
from vllm_compat_worker.weights.names import pattern

OLD_SPELLINGS = {".gamma": ".weight", ".beta": ".bias"}
# A tied output layer repeats the embeddings, and random values would untie it.
TIED = re.compile(r"(lm_head|decoder|embed_out|embed_tokens)\.(weight|bias)$")
# Masks and position tables are derived, not learnt; random ones would be wrong.
LEARNT = re.compile(r"(?<!\.attn)(?<!\.attention)\.(weight|bias)$")
HEAD = re.compile(r"(^|\.)(lm_head(\.decoder)?|embed_out|output|predictions\.decoder)\.weight$")
EMBEDDINGS = re.compile(r"(^|\.)(embed_tokens|wte|embed_in|\w*embeddings?)\.weight$")
MAX_ADDED_VALUES = 50_000_000
# Versions of transformers wrap a tower and a language model in modules of different names.
WRAPPERS = ("model", "language_model", "vision_model")
# Every published checkpoint has these towers inside a `vision_model`.
WRAPPED_TOWERS = ("clip_vision_model", "siglip_vision_model", "siglip2_vision_model")
FIRST_TENSOR = "embeddings.patch_embedding.weight"


def separate_head(weights: Weights) -> tuple[str, str] | None:
    """Return the names of the output layer and the embeddings, if the two hold different values."""
    tensors = weights.tensors
    for head in filter(HEAD.search, tensors):
        shape = tensors[head].tensor.shape
        tables = [n for n in filter(EMBEDDINGS.search, tensors) if tensors[n].tensor.shape == shape]
        if tables and not any(weights.are_alike(tensors[head], tensors[n]) for n in tables):
            return head, tables[0]
    return None


def differences(built: Shapes, real: Shapes) -> dict[str, Any] | None:
    """Return what to rename, drop and add to `built`, or None if the two have too little in common."""
    by_tail = {spelt_anew(name): name for name in real}
    by_tail = {**{name.partition(".")[2]: given for name, given in by_tail.items()}, **by_tail}
    paired = {name: by_tail.get(name) or by_tail.get(name.partition(".")[2]) for name in built}
    # Leaving out a prefix can leave a bare "weight", which matches anything.
    matched = {ours: theirs for ours, theirs in paired.items() if theirs and _is_same(ours, theirs)}
    if len(matched) * 2 < len(built):
        return None
    sizes = {
        large: small
        for ours, theirs in matched.items()
        for large, small in zip(real[theirs], built[ours], strict=False)
    }
    # Tensors that are tied are saved once, under any one of their names.
    for theirs in sorted(filter(TIED.search, real.keys() - matched.values())):
        shape = [sizes.get(size, size) for size in real[theirs]]
        twin = next((n for n in built if n not in matched and built[n] == shape), None)
        matched.update({twin: theirs} if twin else {})
    patterns = {pattern(name) for name in matched.values()}
    extras = {
        name: [sizes.get(size, size) for size in shape]
        for name, shape in real.items()
        if pattern(name) not in patterns and LEARNT.search(name) and not TIED.search(name)
        if all(number == "0" for number in re.findall(r"\.(\d+)\.", name))
    }
    return {
        "renamed": {ours: theirs for ours, theirs in matched.items() if ours != theirs},
        "dropped": sorted(built.keys() - matched.keys()),
        "added": {
            name: shape for name, shape in extras.items() if math.prod(shape) < MAX_ADDED_VALUES
        },
    }


def spelt_anew(name: str) -> str:
    """Return a norm's tensor name with "weight" and "bias" in place of "gamma" and "beta"."""
    stem, dot, last = name.rpartition(".")
    return stem + OLD_SPELLINGS.get(dot + last, dot + last) if "norm" in stem.lower() else name


def _is_same(ours: str, theirs: str) -> bool:
    shorter, longer = sorted((ours, spelt_anew(theirs)), key=len)
    return longer == shorter or ("." in shorter and longer.endswith(f".{shorter}"))


def as_in_checkpoint(built: Shapes, real: Shapes) -> dict[str, str]:
    """Return new names for the built tensors that the checkpoint has under other wrappers."""
    by_core = collections.defaultdict(list)
    for name in real.keys() - built.keys():
        by_core[unwrapped(name)].append(name)
    return {
        name: found[0]
        for name in built
        if name not in real and len(found := by_core[unwrapped(name)]) == 1
    }


def as_published(built: Shapes, tower_type: object) -> dict[str, str]:
    """Return new names for a tower's tensors, where there is no checkpoint to follow."""
    starts = [name.removesuffix(FIRST_TENSOR) for name in built if name.endswith(FIRST_TENSOR)]
    if tower_type not in WRAPPED_TOWERS or len(starts) != 1 or "vision_model." in starts[0]:
        return {}
    (start,) = starts
    return {
        name: f"{start}vision_model.{name.removeprefix(start)}"
        for name in built
        if name.startswith(start)
    }


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)
