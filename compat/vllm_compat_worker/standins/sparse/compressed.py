"""Attention over a window and over compressed groups of earlier tokens, as in DeepSeek-V4."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..arguments import stand_in
from ..attention import store
from . import unrounded
from .latent import attend_to_all, normalized, rotated


def _rotated_at_end(x: Tensor, angles: Tensor) -> Tensor:
    return rotated(x, angles, first=-angles.shape[-1])


@stand_in()
def fused_qnorm_rope_kv_insert_cpu(
    query: Tensor,
    key: Tensor,
    positions: Tensor,
    cache: Tensor,
    slots: Tensor,
    table: Tensor,
    padded_heads: int,
    epsilon: float,
    block_size: int,
) -> Tensor:
    angles = table[positions]
    unrounded.write(unrounded.in_blocks(cache, block_size), _rotated_at_end(key, angles), slots)
    turned = _rotated_at_end(normalized(query, epsilon), angles).to(query.dtype)
    return F.pad(turned, (0, 0, 0, padded_heads - query.shape[1]))


@stand_in()
def save_partial_states_cpu(
    values: Tensor, gates: Tensor, bias: Tensor, positions: Tensor, cache: Tensor, slots: Tensor
) -> None:
    """`bias` has a row for each place in a group."""
    store(cache[:, None], torch.cat([values, gates + bias[positions % len(bias)]], -1), slots)


@stand_in()
def compress_norm_rope_store_cpu(
    states: Tensor,
    windows: Tensor,
    positions: Tensor,
    slots: Tensor,
    weight: Tensor,
    epsilon: float,
    table: Tensor,
    cache: Tensor,
    block_size: int,
    ratio: int,
) -> None:
    """A token that ends a group caches the gated mean of its window, at the group's position."""
    slots = slots[: len(positions)]
    ends = (((positions[: len(slots)] + 1) % ratio == 0) & (slots >= 0)).nonzero().flatten()
    values, gates = unrounded.rows_at(states, windows[ends].clamp(min=0)).chunk(2, -1)
    if windows.shape[1] > ratio:  # A token has one half for the next group, and one for its own.
        size = len(weight)
        values, gates = (
            torch.cat([x[:, :ratio, :size], x[:, ratio:, size:]], 1) for x in (values, gates)
        )
    absent = windows[ends, :, None] < 0
    shares = gates.masked_fill(absent, -torch.inf).softmax(1)
    keys = normalized((values.masked_fill(absent, 0) * shares).sum(1), epsilon) * weight
    keys = _rotated_at_end(keys, table[positions[ends] + 1 - ratio])
    unrounded.write(unrounded.in_blocks(cache, block_size), keys, slots[ends])


@stand_in()
def fused_indexer_q_rope_quant(
    positions: Tensor,
    query: Tensor,
    table: Tensor,
    weights: Tensor,
    softmax_scale: float,
    head_scale: float,
) -> tuple[Tensor, Tensor]:
    return _rotated_at_end(query, table[positions]), weights.float() * softmax_scale * head_scale


@stand_in()
def flash_mla_with_kvcache_cpu(
    out: Tensor,
    query: Tensor,
    window_cache: Tensor,
    window_slots: Tensor,
    window_block_size: int,
    group_cache: Tensor,
    group_slots: Tensor,
    group_block_size: int,
    sinks: Tensor,
    scale: float,
) -> None:
    size = query.shape[-1]
    near, near_places = _keys_at(window_cache, window_slots, window_block_size, size)
    far, far_places = _keys_at(group_cache, group_slots, group_block_size, size)
    for token, heads in enumerate(query):
        keys = torch.cat([near[near_places[token]], far[far_places[token]]])
        out[token] = attend_to_all(heads, keys, size, scale, sinks)


def _keys_at(
    cache: Tensor, slots: Tensor, block_size: int, size: int
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Each key once, and for each token the places of its own among them."""
    used = slots >= 0
    wanted, places = slots[used].unique(return_inverse=True)
    rows = unrounded.rows_at(unrounded.in_blocks(cache, block_size), wanted)
    return unrounded.read(rows, size), places.split(used.sum(1).tolist())


@stand_in()
def project_output(
    heads: Tensor, positions: Tensor, table: Tensor, weight: Tensor, groups: int
) -> Tensor:
    """The values were turned like keys. Turn them back, and project each group of heads."""
    cos, sin = table[positions].chunk(2, -1)
    grouped = _rotated_at_end(heads, torch.cat([cos, -sin], -1)).view(len(heads), groups, -1)
    weight = weight.float().view(groups, -1, grouped.shape[-1])
    return torch.einsum("tgi,goi->tgo", grouped, weight).flatten(1).to(heads.dtype)
