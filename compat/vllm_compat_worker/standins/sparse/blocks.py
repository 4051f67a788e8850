"""Attention over the blocks of tokens that an indexer picked, as in MiniMax-M3.

The kernels that score and attend take the size of a block first, where vLLM's have it built in.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..arguments import ANY, stand_in
from ..attention import attend, store
from .indexer import slots_of
from .latent import normalized, rotated

UNQUANTIZED = {"k_scale": None, "v_scale": None}
EVEN_DECODE = {"query_start_loc": None, "token_to_req_indices": None}


def _tokens(starts: Tensor, cached: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each token's row in the batch, its sequence, and how many tokens it sees."""
    bounds = starts.tolist()
    for sequence, (start, end, before) in enumerate(zip(bounds, bounds[1:], cached.tolist())):
        for row in range(start, end):
            yield row, sequence, max(before + row - start + 1, 0)


def _as_prefill(lengths: Tensor, steps: int) -> tuple[Tensor, Tensor, Tensor]:
    return torch.arange(len(lengths) + 1) * steps, lengths, lengths - steps


@stand_in()
def gemma_rmsnorm_mxfp8(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, mxfp8: bool = True
) -> tuple[Tensor, None]:
    if mxfp8:
        raise NotImplementedError("the stand-ins have no norm that quantizes")
    total = x if residual is None else residual.add_(x)
    return (normalized(total, eps) * (1 + weight.float())).to(x.dtype), None


@stand_in(
    kv_cache_dtype="auto",
    q_fp8_out=None,
    q_fp8_scale=ANY,
    kv_k_scale=None,
    kv_v_scale=None,
    write_qkv=True,
)
def fused_minimax_m3_qknorm_rope_kv_insert(
    projected: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    table: Tensor,
    positions: Tensor,
    heads: int,
    key_heads: int,
    rotary_size: int,
    epsilon: float,
    index_query_weight: Tensor | None = None,
    index_key_weight: Tensor | None = None,
    index_heads: int = 0,
    slots: Tensor | None = None,
    index_slots: Tensor | None = None,
    cache: Tensor | None = None,
    index_cache: Tensor | None = None,
    block_size: int = 0,
    query_out: Tensor | None = None,
    index_query_out: Tensor | None = None,
) -> None:
    """Normalize and turn each query and key in place. A sparse layer also fills its caches."""
    counts = [heads, key_heads, key_heads, index_heads, min(index_heads, 1)]
    parts = projected.view(len(projected), sum(counts), -1).split(counts, 1)
    query, key, value, index_query, index_key = parts
    weights = query_weight, key_weight, None, index_query_weight, index_key_weight
    for part, weight in zip(parts, weights):
        if weight is not None:
            scaled = normalized(part, epsilon) * (1 + weight.float())
            part.copy_(rotated(scaled, table[positions], interleaved=False))
    for out, part in ((query_out, query), (index_query_out, index_query)):
        if out is not None:
            out.copy_(part.flatten(1))
    if cache is not None and slots is not None:
        store(cache, torch.cat([key, value], -1), slots)
    if index_cache is not None and index_slots is not None:
        store(index_cache[:, None], index_key.to(index_cache.dtype), index_slots)


@stand_in(longest_query=ANY, longest=ANY, key_heads=ANY)
def minimax_m3_index_score(
    size: int,
    query: Tensor,
    cache: Tensor,
    tables: Tensor,
    starts: Tensor,
    lengths: Tensor,
    cached: Tensor,
) -> Tensor:
    """For each head and token, the largest product with a key of each block."""
    count, page = -(-int(lengths.max()) // size), cache.shape[1]
    scores = torch.full((query.shape[1], len(query), count), -torch.inf)
    for row, sequence, seen in _tokens(starts, cached):
        slots = slots_of(tables[sequence], seen, page)
        products = query[row].float() @ cache[slots // page, slots % page].float().T
        padded = F.pad(products, (0, count * size - seen), value=-torch.inf)
        scores[:, row] = padded.view(len(padded), count, size).amax(-1)
    return scores


@stand_in()
def minimax_m3_index_topk(
    size: int,
    scores: Tensor,
    starts: Tensor,
    cached: Tensor,
    longest_query: int,
    count: int,
    first_blocks: int,
    last_blocks: int,
    out: Tensor,
) -> Tensor:
    """The first and the last blocks that a token sees are always among its picks."""
    for row, _, seen in _tokens(starts, cached):
        visible = -(-seen // size)
        candidates = scores[:, row, :visible].clone()
        candidates[:, :first_blocks] = candidates[:, max(visible - last_blocks, 0) :] = torch.inf
        best = candidates.topk(min(count, visible)).indices
        out[:, row] = F.pad(best, (0, count - best.shape[1]), value=-1)
    return out[:, : scores.shape[1]]


@stand_in(**EVEN_DECODE)
def minimax_m3_index_decode(
    size: int,
    query: Tensor,
    cache: Tensor,
    tables: Tensor,
    lengths: Tensor,
    longest: int,
    count: int,
    first_blocks: int,
    last_blocks: int,
    key_heads: int,
    steps: int,
    most_steps: int,
    out: Tensor,
) -> Tensor:
    starts, _, cached = batch = _as_prefill(lengths, steps)
    scores = minimax_m3_index_score(size, query, cache, tables, *batch)
    limits = count, first_blocks, last_blocks
    return minimax_m3_index_topk(size, scores, starts, cached, steps, *limits, out)


@stand_in(**UNQUANTIZED)
def minimax_m3_sparse_attn(
    size: int,
    query: Tensor,
    cache: Tensor,
    picked: Tensor,
    tables: Tensor,
    starts: Tensor,
    lengths: Tensor,
    cached: Tensor,
    longest_query: int,
    key_heads: int,
    scale: float,
    out: Tensor,
) -> None:
    """Each key head has picks of its own. The cache has a key and its value side by side."""
    page, group = cache.shape[2], query.shape[1] // key_heads
    for row, sequence, seen in _tokens(starts, cached):
        slots, blocks = slots_of(tables[sequence], seen, page), torch.arange(seen) // size
        for head in range(key_heads):
            chosen = slots[torch.isin(blocks, picked[head, row])]
            keys, values = cache[chosen // page, head, chosen % page][:, None].chunk(2, -1)
            heads = slice(head * group, (head + 1) * group)
            out[row, heads] = attend(query[None, row, heads], keys, values, scale, causal=False)[0]


@stand_in(**UNQUANTIZED, **EVEN_DECODE)
def minimax_m3_sparse_attn_decode(
    size: int,
    query: Tensor,
    cache: Tensor,
    picked: Tensor,
    tables: Tensor,
    lengths: Tensor,
    key_heads: int,
    scale: float,
    out: Tensor,
    steps: int,
) -> None:
    batch = tables, *_as_prefill(lengths, steps), steps
    minimax_m3_sparse_attn(size, query, cache, picked, *batch, key_heads, scale, out)
