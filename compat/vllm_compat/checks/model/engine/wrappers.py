"""Versions of transformers wrap a tower and a language model in modules of different names."""

import collections

from vllm_compat.inputs.weights import Shapes

WRAPPERS = ("model", "language_model", "vision_model")
# Every published checkpoint has these towers inside a `vision_model`.
WRAPPED_TOWERS = ("clip_vision_model", "siglip_vision_model", "siglip2_vision_model")
FIRST_TENSOR = "embeddings.patch_embedding.weight"


def as_in_checkpoint(built: Shapes, real: Shapes) -> dict[str, str]:
    """New names for the built tensors that the checkpoint has under other wrappers."""
    by_core = collections.defaultdict(list)
    for name in real.keys() - built.keys():
        by_core[unwrapped(name)].append(name)
    return {
        name: found[0]
        for name in built
        if name not in real and len(found := by_core[unwrapped(name)]) == 1
    }


def as_published(built: Shapes, tower_type: object) -> dict[str, str]:
    """New names for a tower's tensors, where there is no checkpoint to follow."""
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
