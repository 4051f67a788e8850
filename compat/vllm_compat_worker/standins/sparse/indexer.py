"""The kernels with which an indexer scores earlier tokens, and picks the best of them."""

from __future__ import annotations

import torch
from torch import Tensor

from ..arguments import ANY, stand_in
from . import unrounded


def slots_of(table: Tensor, length: int, block_size: int) -> Tensor:
    positions = torch.arange(length)
    return table[positions // block_size].long() * block_size + positions % block_size


def score(query: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
    """One token's weighted sum, over its heads, of the positive products with each key."""
    return weights.float() @ (query.float() @ keys.T).relu()


def pick(scores: Tensor, out: Tensor) -> None:
    """Fill `out` with the places of the best scores, and then with -1."""
    count = min(len(out), len(scores))
    ranked = scores.sort(descending=True)
    if count < len(scores) and not ranked.values[count - 1 : count + 1].any():
        raise NotImplementedError(
            "tokens tie at a score of zero, so the indexer has no one right choice; "
            "raise index_n_heads or index_topk"
        )
    out.fill_(-1)
    out[:count] = ranked.indices[:count]


@stand_in(eps=ANY, dtype=ANY, column_major_scales=False, use_ue8m0=ANY)
def per_token_group_quant_fp8(x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """For the indexer's queries, which stay exact like its keys."""
    return x, torch.ones(*x.shape[:-1], x.shape[-1] // group_size)


@stand_in(quant_block_size=ANY, scale_format=ANY)
def indexer_k_quant_and_cache(keys: Tensor, cache: Tensor, slots: Tensor) -> None:
    unrounded.write(cache, keys, slots)


@stand_in()
def cp_gather_indexer_k_quant_cache(
    cache: Tensor, keys: Tensor, scales: Tensor, tables: Tensor, starts: Tensor
) -> None:
    bounds = starts.tolist()
    for table, start, end in zip(tables, bounds, bounds[1:]):
        rows = unrounded.rows_at(cache, slots_of(table, end - start, cache.shape[1]))
        keys.view(torch.uint8)[start:end] = rows[:, : keys.shape[1]]


@stand_in(logits_dtype=ANY)
def fp8_fp4_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    max_seqlen_k: int,
) -> Tensor:
    """Each row begins with the first key of its own sequence."""
    queries = _exact(*q)
    keys = unrounded.read(kv[0], queries.shape[-1])
    logits = torch.full((len(queries), max_seqlen_k), torch.nan)
    for row, (start, end) in enumerate(zip(cu_seqlen_ks.tolist(), cu_seqlen_ke.tolist())):
        logits[row, : end - start] = score(queries[row], keys[start:end], weights[row])
    return logits


@stand_in(logits_dtype=ANY, indices=None)
def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_tables: Tensor,
    schedule_metadata: Tensor,
    max_model_len: int,
) -> Tensor:
    """The queries are [sequences, tokens, heads, size]."""
    queries, cache = _exact(*q), kv_cache[:, :, 0]
    steps = queries.shape[1]
    logits = torch.full((len(queries) * steps, max_model_len), torch.nan)
    for row, length in enumerate(_lengths_by_token(context_lens, steps)):
        slots = slots_of(block_tables[row // steps], length, cache.shape[1])
        keys = unrounded.read(unrounded.rows_at(cache, slots), queries.shape[-1])
        logits[row, :length] = score(queries[row // steps, row % steps], keys, weights[row])
    return logits


@stand_in(rows=ANY, row_stride=ANY, column_stride=ANY, count=ANY)
def top_k_per_row_prefill(logits: Tensor, starts: Tensor, ends: Tensor, out: Tensor) -> None:
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist())):
        pick(logits[row, start:end], out[row])


@stand_in(rows=ANY, row_stride=ANY, column_stride=ANY, count=ANY)
def top_k_per_row_decode(logits: Tensor, steps: int, lengths: Tensor, out: Tensor) -> None:
    for row, length in enumerate(_lengths_by_token(lengths, steps)):
        pick(logits[row, :length], out[row])


def _exact(queries: Tensor, scales: Tensor | None) -> Tensor:
    if scales is not None or queries.element_size() == 1:
        raise NotImplementedError("the stand-ins cannot keep this indexer's queries from rounding")
    return queries


def _lengths_by_token(lengths: Tensor, steps: int) -> list[int]:
    """vLLM gives a length for each token, or only for the last of each sequence."""
    if lengths.ndim == 1:
        lengths = lengths[:, None] + torch.arange(1 - steps, 1)
    return [max(length, 0) for length in lengths.flatten().tolist()]
