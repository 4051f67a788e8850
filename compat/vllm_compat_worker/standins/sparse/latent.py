"""Latent attention over the tokens that an indexer picked, as in DeepSeek-V3.2 and GLM-5."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..arguments import ANY, stand_in
from ..attention import attend, store
from . import unrounded


def normalized(x: Tensor, epsilon: float) -> Tensor:
    wide = x.float()
    return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)


def rotated(x: Tensor, angles: Tensor, interleaved: bool = True, first: int = 0) -> Tensor:
    """Turn pairs of features, from `first` on. `angles` has each token's cosines, then sines."""
    out = x.to(torch.float32, copy=True)
    cos, sin = angles.float().view(len(x), *[1] * (x.ndim - 2), angles.shape[-1]).chunk(2, -1)
    part = out[..., first:][..., : angles.shape[-1]]
    real, imaginary = (part[..., ::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    new_real, new_imaginary = real * cos - imaginary * sin, imaginary * cos + real * sin
    real.copy_(new_real)
    imaginary.copy_(new_imaginary)
    return out


def attend_to_all(
    query: Tensor, keys: Tensor, width: int, scale: float, sinks: Tensor | None
) -> Tensor:
    """One token's heads share the keys, whose first `width` features are also the values."""
    keys = keys[:, None]
    return attend(query[None], keys, keys[..., :width], scale, causal=False, sinks=sinks)[0]


@stand_in()
def sparse_latent_attention(
    query: Tensor, rows: Tensor, picked: Tensor, width: int, scale: float, sinks: Tensor | None
) -> Tensor:
    """`picked` has each token's rows of the cache, or -1."""
    out = query.new_zeros(*query.shape[:2], width)
    for token, picks in enumerate(picked.long()):
        if len(keys := rows[picks[picks >= 0]]):
            out[token] = attend_to_all(query[token], keys, width, scale, sinks)
    return out


@stand_in(NUM_TOPK_TOKENS=ANY, BLOCK_N=ANY, HAS_PREFILL_WORKSPACE=False, idx_mapping=None)
def triton_convert_req_index_to_global_index(
    req_id: Tensor,
    block_table: Tensor,
    token_indices: Tensor,
    BLOCK_SIZE: int = 64,
    BLOCK_STRIDE_ROWS: int | None = None,
    return_valid_counts: bool = False,
    out: Tensor | None = None,
    valid_counts_out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """From places in a sequence to rows of the cache. Rows that are counted come first."""
    places = token_indices.long().clamp(min=0)
    blocks = block_table[req_id.long()[:, None], places // BLOCK_SIZE]
    rows = blocks * (BLOCK_STRIDE_ROWS or BLOCK_SIZE) + places % BLOCK_SIZE
    rows = rows.masked_fill(token_indices < 0, -1).int()
    if return_valid_counts:
        rows = rows.gather(1, (rows < 0).int().sort(stable=True).indices)
    rows = rows if out is None else out.copy_(rows)
    if not return_valid_counts:
        return rows
    counts = (rows >= 0).sum(1, dtype=torch.int32)
    return rows, counts if valid_counts_out is None else valid_counts_out.copy_(counts)


@stand_in(
    indexer_cache_shuffled=False,
    mla_kv_cache_dtype="auto",
    mla_k_scale=ANY,
    skip_scale=ANY,
    index_k_out=None,
)
def fused_norm_rope(
    positions: Tensor,
    query: Tensor,
    query_weight: Tensor,
    query_epsilon: float,
    latent: Tensor,
    latent_weight: Tensor,
    latent_epsilon: float,
    rotary: Tensor,
    table: Tensor,
    index_key: Tensor,
    index_weight: Tensor,
    index_bias: Tensor,
    index_epsilon: float,
    index_table: Tensor,
    picked: Tensor,
    slot_mapping: Tensor | None,
    indexer_slot_mapping: Tensor | None,
    indexer_k_cache: Tensor | None,
    mla_kv_cache: Tensor | None,
    has_indexer: bool,
    index_rope_interleave: bool,
    kv_c_out: Tensor,
    k_pe_out: Tensor,
) -> Tensor:
    """Normalize, turn and cache the keys of both the attention and its indexer."""
    kv_c_out.copy_(normalized(latent, latent_epsilon) * latent_weight)
    k_pe_out.copy_(rotated(rotary, table[positions]))
    if mla_kv_cache is not None and slot_mapping is not None:
        store(mla_kv_cache[:, None], torch.cat([kv_c_out, k_pe_out], -1), slot_mapping)
    if has_indexer:
        picked[: len(positions)] = -1
    if has_indexer and indexer_k_cache is not None and indexer_slot_mapping is not None:
        key = F.layer_norm(index_key.float(), index_key.shape[1:], eps=index_epsilon)
        key = rotated(
            key * index_weight + index_bias, index_table[positions], index_rope_interleave
        )
        unrounded.write(indexer_k_cache, key, indexer_slot_mapping)
    return (normalized(query, query_epsilon) * query_weight).to(query.dtype)


@stand_in(quantize_mqa=False)
def fused_q(
    positions: Tensor,
    rotary: Tensor,
    table: Tensor,
    index_query: Tensor,
    index_table: Tensor,
    absorbed: Tensor,
    query_scale: Tensor,
    index_weights: Tensor,
    softmax_scale: float,
    head_scale: float,
    has_indexer: bool,
    index_rope_interleave: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """Turn both queries. `absorbed` and `query_scale` count only where the cache is quantized."""
    turned = rotated(rotary, table[positions]).to(rotary.dtype)
    if not has_indexer:
        return None, None, turned
    index_query = rotated(index_query, index_table[positions], index_rope_interleave)
    return index_query, index_weights.float() * softmax_scale * head_scale, turned
