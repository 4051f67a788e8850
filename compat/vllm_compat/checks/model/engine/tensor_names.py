"""Give a miniature the checkpoint's own tensor names, so that it has the checkpoint's faults."""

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


def own_head(weights: Weights) -> tuple[str, str] | None:
    """The names of the output layer and the embeddings, if the two hold different values."""
    tensors = weights.tensors
    for head in filter(HEAD.search, tensors):
        shape = tensors[head].tensor.shape
        tables = [n for n in filter(EMBEDDINGS.search, tensors) if tensors[n].tensor.shape == shape]
        if tables and not any(weights.are_alike(tensors[head], tensors[n]) for n in tables):
            return head, tables[0]
    return None


def differences(built: Shapes, real: Shapes) -> dict[str, Any] | None:
    """What to rename, drop and add to `built`. None if the two have too little in common."""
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
    stem, dot, last = name.rpartition(".")
    return stem + OLD_SPELLINGS.get(dot + last, dot + last) if "norm" in stem.lower() else name


def _is_same(ours: str, theirs: str) -> bool:
    shorter, longer = sorted((ours, spelt_anew(theirs)), key=len)
    return longer == shorter or ("." in shorter and longer.endswith(f".{shorter}"))
