"""Cut a model's sizes down while keeping every kind of layer."""

from __future__ import annotations

import math

from . import sparse, state_space, towers
from .keys import (
    EXPERTS,
    EXPERTS_PER_TOKEN,
    HEAD_SIZE,
    HEADS,
    INNER_WIDTHS,
    KV_HEADS,
    LAYERS,
    OTHER_HEADS,
    OTHER_KV_HEADS,
    SAME_AS_WIDTH,
    WIDTH,
    Config,
    first_size,
    sizes_of,
)

# Keys whose value N says that every Nth layer is of another kind.
PERIODS = (
    "sliding_window_pattern",
    "full_attention_interval",
    "decoder_sparse_step",
    "interleave_moe_layer_step",
    "moe_layer_freq",
    "attn_layer_period",
    "expert_layer_period",
    "global_attn_every_n_layers",
    "no_rope_layer_interval",
)
# Keys whose value N says that the layers from N on are of another kind.
BOUNDARIES = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
# Keys that list the numbers of some layers.
LAYER_NUMBERS = (
    "cross_attention_layers",
    "hybrid_layer_ids",
    "mlp_only_layers",
    "moe_layers",
    "full_attn_idxs",
    "attn_layer_indices",
)
# Maps the numbers of some layers to the settings in which they differ.
PER_LAYER = "per_layer_config"
HEADS_BY_LAYER = "num_attention_heads_per_layer"
# Where one stack of layers runs several times, each run counts towards the number of layers.
STACK = "num_layers_per_stack"
# The CPU's attention backends take these.
COMMON_HEAD_SIZES = (32, 64, 80, 96, 112, 128, 192, 256)
MAX_INNER_WIDTH = 256
MAX_EXPERTS = 8
MAX_POSITIONS = 2**20
GROUPS = ("n_group", "num_expert_group")


def shrink(
    config: Config,
    defaults: Config,
    narrow: bool = True,
    shallow: bool = True,
    is_for_gpu: bool = False,
) -> Config:
    """Return `config` with smaller sizes. `defaults` has the values that the file leaves out."""
    full = {**defaults, **config}
    changes = {**(_fewer_layers(full) if shallow else {}), **_fewer_experts(full)}
    changes.update(_fewer_positions(full))
    if narrow:
        changes.update(_narrower(full, is_for_gpu))
        changes.update(_narrower_by_layer(full, {**full, **changes}))
        changes.update(_without_square_experts(full, {**full, **changes}))
    for key, value in full.items():
        if key == PER_LAYER and isinstance(value, dict):
            changes[key] = _fit_exceptions(value, {**full, **changes})
        elif isinstance(value, dict) and key.endswith("_config"):
            inner = config.get(key) or value, defaults.get(key) or {}
            changes[key] = shrink(*inner, narrow, shallow, is_for_gpu)
    changes.update(state_space.fit(full, {**full, **changes}, is_for_gpu))
    for part in (sparse, towers):
        changes.update(part.fit(full, {**full, **changes}))
    return {**config, **{key: value for key, value in changes.items() if value != full.get(key)}}


def _fewer_layers(config: Config) -> Config:
    layers = first_size(config, LAYERS)
    if (stack := first_size(config, (STACK,))) and layers % stack == 0:
        return {STACK: 1, "num_hidden_layers": layers // stack}
    per_layer = {
        key: value
        for key, value in config.items()
        if key not in LAYER_NUMBERS and key != "architectures" and not key.endswith(("_id", "_ids"))
        if isinstance(value, list) or key == "hybrid_override_pattern"
        if value and len(value) == layers
    }
    numbered = {key: config[key] for key in LAYER_NUMBERS if isinstance(config.get(key), list)}
    needed = [2, *sizes_of(config, PERIODS).values()]
    needed += [boundary + 1 for boundary in sizes_of(config, BOUNDARIES).values()]
    needed += [kinds.index(kind) + 1 for kinds in per_layer.values() for kind in kinds]
    needed += [min(numbers) + 1 for numbers in numbered.values() if numbers]
    if isinstance(config.get(PER_LAYER), dict) and config[PER_LAYER]:
        needed.append(min(map(int, config[PER_LAYER])) + 1)
    if config.get("use_sliding_window"):
        needed.append(config.get("max_window_layers", 0) + 1)
    # The last layers may read the cache of earlier ones, of which each kind must be there.
    sharing = min(first_size(config, ("num_kv_shared_layers",)), 1)
    kept = min(layers, max(needed) + sharing)
    return {
        **{key: kept for key, count in sizes_of(config, LAYERS).items() if count == layers},
        **{key: kinds[:kept] for key, kinds in per_layer.items()},
        **{key: [n for n in numbers if n < kept] for key, numbers in numbered.items() if kept},
        **({"num_kv_shared_layers": sharing} if sharing else {}),
        **{
            key: min(count, kept) for key, count in sizes_of(config, ("max_window_layers",)).items()
        },
    }


def _narrower(config: Config, is_for_gpu: bool) -> Config:
    changes = {
        key: min(size, MAX_INNER_WIDTH) for key, size in sizes_of(config, INNER_WIDTHS).items()
    }
    width, heads = first_size(config, WIDTH), first_size(config, HEADS)
    if not (width and heads):
        return changes
    kv_heads = first_size(config, KV_HEADS) or heads
    # Multi-head, grouped-query and multi-query attention each stay what they are.
    new_heads, new_kv_heads = {1: (2, 1), heads: (2, 2)}.get(kv_heads, (4, 2))
    if heads <= new_heads:
        new_heads, new_kv_heads = heads, kv_heads
    # The model's own head size keeps its rotary settings valid.
    head_size = first_size(config, HEAD_SIZE) or width // heads
    # Latent attention names its head sizes separately.
    if config.keys() & {"kv_lora_rank", "qk_rope_head_dim"}:
        new_width = min(width, 256)
    else:
        if head_size not in COMMON_HEAD_SIZES and not is_for_gpu:
            head_size = 64
            changes.update(dict.fromkeys(sizes_of(config, HEAD_SIZE), head_size))
        new_width = new_heads * head_size
        # A width that is not the sum of the heads' stays so, which is also much less to compute.
        if not is_for_gpu and first_size(config, HEAD_SIZE) not in (0, width // heads):
            new_width = min(width, 256 if new_width == 128 else 128)
    # Some of vLLM's models take the customary ratio for granted, and never read the key.
    customary = [key for key, size in sizes_of(config, INNER_WIDTHS).items() if size == 4 * width]
    # Those are the older ones, whose heads are small.
    changes.update(dict.fromkeys(customary if new_width <= 512 else (), 4 * new_width))
    same_as_width = (*WIDTH, *SAME_AS_WIDTH)
    changes.update(
        {k: new_width for k, size in sizes_of(config, same_as_width).items() if size == width}
    )
    changes.update(dict.fromkeys(sizes_of(config, HEADS), new_heads))
    changes.update(dict.fromkeys(sizes_of(config, KV_HEADS), new_kv_heads))
    for key, count in sizes_of(config, OTHER_HEADS).items():
        changes[key] = new_heads * math.ceil(count / heads)
    for key, count in sizes_of(config, OTHER_KV_HEADS).items():
        changes[key] = math.gcd(new_heads, math.ceil(count * new_kv_heads / kv_heads))
    return changes


def _narrower_by_layer(full: Config, small: Config) -> Config:
    changes = {
        key: [min(size, MAX_INNER_WIDTH) for size in small[key]]
        for key in INNER_WIDTHS
        if isinstance(small.get(key), list) and all(type(size) is int for size in small[key])
    }
    if (heads := first_size(full, HEADS)) and isinstance(small.get(HEADS_BY_LAYER), list):
        multiples = [math.ceil(count / heads) for count in small[HEADS_BY_LAYER]]
        changes[HEADS_BY_LAYER] = [first_size(small, HEADS) * multiple for multiple in multiples]
    return changes


def _without_square_experts(full: Config, small: Config) -> Config:
    """Loaders tell by its shape whether a stack of experts is transposed."""
    other = {MAX_INNER_WIDTH: 384, 2 * MAX_INNER_WIDTH: 128}.get(first_size(small, WIDTH))
    if not (other and first_size(small, EXPERTS)):
        return {}
    return {
        key: other
        for key, size in sizes_of(small, INNER_WIDTHS).items()
        if size == MAX_INNER_WIDTH < full[key]
    }


def _fewer_positions(config: Config) -> Config:
    """vLLM tabulates the rotation of every position, which for millions takes gigabytes."""
    positions = first_size(config, ("max_position_embeddings",))
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    if positions <= MAX_POSITIONS or not isinstance(rope, dict):
        return {}
    if rope.get("rope_type") not in ("default", "llama3"):  # Others may depend on their number.
        return {}
    # With the second key, a release still accepts every `max_model_len` that the model has.
    return {"max_position_embeddings": MAX_POSITIONS // 4, "model_max_length": positions}


def _fit_exceptions(by_layer: Config, small: Config) -> Config:
    """No layer has more heads, or a wider network, than the others now have."""
    limits = sizes_of(small, (*HEADS, *KV_HEADS, *INNER_WIDTHS))
    return {
        layer: {**sizes, **{k: min(n, limits[k]) for k, n in sizes_of(sizes, (*limits,)).items()}}
        for layer, sizes in by_layer.items()
        if int(layer) < first_size(small, LAYERS)
    }


def _fewer_experts(config: Config) -> Config:
    if first_size(config, EXPERTS) <= MAX_EXPERTS:
        return {}
    limits = {EXPERTS: MAX_EXPERTS, EXPERTS_PER_TOKEN: 2, GROUPS: 2, ("topk_group",): 1}
    limits[("zero_expert_num",)] = MAX_EXPERTS // 2
    return {
        key: min(count, limit)
        for names, limit in limits.items()
        for key, count in sizes_of(config, names).items()
    }
