"""The changes with which a model may start for its card after all."""

import re
from collections.abc import Iterator

from vllm_compat.checks.change import Change
from .starting import MAX_CARDS, SPLITS, Rehearsal, Start

BACKENDS = ("TRITON_ATTN", "FLEX_ATTENTION", "XFORMERS", "FLASHINFER")
SHORTEST_CONTEXT = 2048
LARGER_SHARE = 0.95


def for_refusal(rehearsal: Rehearsal, start: Start) -> Iterator[Change]:
    """Yield changes, first those that the error's words point to. They only order the tries."""
    crash, options = start.crash, rehearsal.model.options
    assert crash is not None
    if re.search(r"kv.cache", crash.message, re.IGNORECASE) and "dtype" in start.facts:
        yield _set(kv_cache_dtype=start.facts["dtype"])
    if re.search(r"float(16|32)|dtype", crash.message, re.IGNORECASE):
        others = [d for d in ("bfloat16", "float16", "float32") if d != start.facts.get("dtype")]
        yield from (_set(dtype=dtype) for dtype in others)
    users = rehearsal.model.dispensable_options
    named = [name for name in users if name in crash.message or str(options[name]) in crash.message]
    yield from (Change(options={name: None}) for name in named)
    if any("attention" in frame.module for frame in crash.frames):
        if "attention_backend" in rehearsal.full.known_options:
            yield from (_set(attention_backend=name) for name in BACKENDS)
        else:
            yield Change(variables={"VLLM_USE_V1": "0"})
            yield from (Change(variables={"VLLM_ATTENTION_BACKEND": name}) for name in BACKENDS)
    if (count := rehearsal.cards) > 1:
        yield from [_split(size, 1) for size in (32, 16, 8, 4, 2) if size < count][:2]
        yield _split(1, count)
        yield _split(1, 1)
    yield from (Change(options={name: None}) for name in users)


def for_memory(rehearsal: Rehearsal, start: Start) -> Iterator[Change]:
    """Yield the changes that would make room, if the figures hold."""
    facts = start.facts
    if facts["fixed_cache"]:
        yield _set(kv_cache_memory_bytes=None)
    if start.spare + facts["budget"] * (LARGER_SHARE / facts["share"] - 1) >= 0:
        yield _set(gpu_memory_utilization=LARGER_SHARE)
    if facts["dtype"] == "float32":
        yield from (_set(dtype=dtype) for dtype in ("bfloat16", "float16"))
    length, room = facts["max_model_len"], start.spare + facts["cache"]
    shorter = min(int(length * room / max(facts["cache"], 1)), length - 1) // 1024 * 1024
    if shorter >= SHORTEST_CONTEXT:
        yield _set(max_model_len=shorter)
    elif length > 2 * SHORTEST_CONTEXT and facts["budget"] - facts["weights"] > facts["margin"] / 4:
        yield _set(max_model_len=2 * SHORTEST_CONTEXT)  # The margin may fall with the context too.
    factor = 2
    while (facts["weights"] + facts["margin"]) / factor > facts["budget"]:
        factor *= 2
    tensor, pipeline = (rehearsal.model.options.get(name, 1) for name in SPLITS)
    if rehearsal.cards * factor <= MAX_CARDS:
        yield _split(tensor * factor, pipeline)
        yield _split(tensor, pipeline * factor)


def _set(**options: object) -> Change:
    return Change(options=options)


def _split(tensor: int, pipeline: int) -> Change:
    sizes = [size if size > 1 else None for size in (tensor, pipeline)]
    return Change(options=dict(zip(SPLITS, sizes, strict=True)))
