"""Paged attention for the three cache interfaces that vLLM's CPU backends have had."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .arguments import ANY, stand_in

# The scales count only where the cache is quantized.
PLAIN_CACHE = {"kv_cache_dtype": "auto", "k_scale": ANY, "v_scale": ANY}
# What the running layer asks of `attend`, where its backend does not tell the kernels.
LAYER_OPTIONS: dict[str, Any] = {}


@contextlib.contextmanager
def in_layer(options: dict[str, Any]) -> Iterator[None]:
    LAYER_OPTIONS.update(options)
    try:
        yield
    finally:
        LAYER_OPTIONS.clear()


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    *,
    causal: bool = True,
    alibi: Tensor | None = None,
    window: int = 0,
    softcap: float = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """One sequence, as [tokens, heads, size]. The queries are the last tokens of the keys."""
    group = query.shape[1] // keys.shape[1]
    keys, values = (x.float().repeat_interleave(group, 1) for x in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", query.float(), keys) * scale
    positions = torch.arange(len(keys))
    ahead = positions - positions[len(keys) - len(query) :, None]
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    if alibi is not None:
        scores += alibi.view(-1, 1, 1) * ahead
    if causal:
        scores.masked_fill_(ahead > 0, -torch.inf)
    if window > 0:
        scores.masked_fill_(ahead.abs() >= window, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks.float().view(-1, 1, 1))
    return torch.einsum("hqk,khd->qhd", (scores - total).exp(), values).to(query.dtype)


def store(cache: Tensor, states: Tensor, slots: Tensor) -> None:
    """Write to a cache of [blocks, heads, block size, size]. A negative slot is padding."""
    used = (slots.flatten()[: len(states)] >= 0).nonzero().flatten()
    slots = slots.flatten()[used].long()
    cache[slots // cache.shape[2], :, slots % cache.shape[2]] = states[used].view(
        len(used), cache.shape[1], *cache.shape[3:]
    )


def attend_paged(
    out: Tensor,
    query: Tensor,
    caches: tuple[Tensor, Tensor],
    tables: Tensor,
    starts: list[int],
    lengths: list[int],
    scale: float,
    **options: Any,
) -> None:
    block_size = caches[0].shape[2]
    for row, (start, end, length) in enumerate(zip(starts, starts[1:], lengths)):
        positions = torch.arange(length)
        blocks = tables[row, positions // block_size].long()
        keys, values = (cache[blocks, :, positions % block_size].flatten(2) for cache in caches)
        result = attend(query[start:end], keys, values, scale, **LAYER_OPTIONS, **options)
        out[start:end] = result.view_as(out[start:end])


def tokens_first(key_cache: Tensor, value_cache: Tensor) -> tuple[Tensor, Tensor]:
    """View the first engine's caches, which split the head size around the block axis."""
    return key_cache.transpose(2, 3), value_cache.transpose(2, 3)


@stand_in(**PLAIN_CACHE)
def reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    for cache, states in zip(tokens_first(key_cache, value_cache), (key, value)):
        store(cache, states, slots)


@stand_in(
    **PLAIN_CACHE,
    tp_rank=ANY,
    blocksparse_local_blocks=0,
    blocksparse_vert_stride=0,
    blocksparse_block_size=ANY,
    blocksparse_head_sliding_step=ANY,
)
def paged_attention_v1(
    out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    kv_heads: int,
    scale: float,
    tables: Tensor,
    lengths: Tensor,
    block_size: int,
    longest: int,
    alibi: Tensor | None,
) -> None:
    caches, starts = tokens_first(key_cache, value_cache), list(range(len(query) + 1))
    attend_paged(out, query, caches, tables, starts, lengths.tolist(), scale, alibi=alibi)


class IpexPagedAttention:
    """The three calls that the second engine's first CPU backend makes to Intel's extension."""

    @staticmethod
    @stand_in()
    def reshape_and_cache(
        key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
    ) -> None:
        store(key_cache, key, slots)
        store(value_cache, value, slots)

    @staticmethod
    def flash_attn_varlen_func(out: Tensor, query: Tensor, *rest: Any) -> None:
        keys, values, starts, key_starts, _, _, scale, causal, tables, alibi = rest
        if keys.ndim == 5:
            keys, values = tokens_first(keys, values)
        spans = starts.tolist(), key_starts.diff().tolist()
        attend_paged(out, query, (keys, values), tables, *spans, scale, causal=causal, alibi=alibi)

    @staticmethod
    def single_query_cached_kv_attention(out: Tensor, query: Tensor, *rest: Any) -> None:
        keys, values, _, scale, tables, lengths, _, _, alibi = rest
        spans = list(range(len(query) + 1)), lengths.tolist()
        attend_paged(out, query, (keys, values), tables, *spans, scale, alibi=alibi)


@stand_in(isa=ANY, **PLAIN_CACHE)
def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> None:
    IpexPagedAttention.reshape_and_cache(key, value, key_cache, value_cache, slot_mapping)


@stand_in(scheduler_metadata=ANY, dynamic_causal=None, **PLAIN_CACHE)
def cpu_attention_with_kv_cache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    causal: bool,
    alibi_slopes: Tensor | None,
    sliding_window: int | tuple[int, int],
    block_table: Tensor,
    softcap: float,
    s_aux: Tensor | None,
) -> None:
    # A pair counts the tokens to each side; a number includes the token itself.
    window = sliding_window if isinstance(sliding_window, int) else sliding_window[0] + 1
    attend_paged(
        output,
        query,
        (key_cache, value_cache),
        block_table,
        query_start_loc.tolist(),
        seq_lens.tolist(),
        scale,
        causal=causal,
        alibi=alibi_slopes,
        window=window,
        softcap=softcap,
        sinks=s_aux,
    )


@stand_in(kv_cache_dtype="auto", scale=ANY, skip_scale=ANY)
def concat_and_cache_mla(latent: Tensor, rotary: Tensor, cache: Tensor, slots: Tensor) -> None:
    store(cache[:, None], torch.cat([latent, rotary], -1), slots)


@stand_in()
def mla_decode_kvcache(
    out: Tensor, query: Tensor, cache: Tensor, scale: float, tables: Tensor, lengths: Tensor
) -> None:
    """Latent attention has one key head, whose first part is also the value."""
    caches = cache[:, None], cache[:, None, :, : out.shape[-1]]
    attend_paged(out, query, caches, tables, list(range(len(query) + 1)), lengths.tolist(), scale)


@stand_in(
    **dict.fromkeys(("seqlen_k", "max_seqlen_q", "max_seqlen_k", "zero_tensors"), ANY),
    **dict.fromkeys(("pdropout", "return_softmax", "logits_soft_cap"), 0),
    **dict.fromkeys(("window_size_left", "window_size_right"), -1),
    gen_=None,
    alibi_slopes=None,
)
def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    seqlen_q: Tensor,
    softmax_scale: float,
    is_causal: bool,
) -> None:
    """Intel's prefill, which the first engine uses for latent attention."""
    starts = seqlen_q.tolist()
    for span in map(slice, starts, starts[1:]):
        out[span] = attend(query[span], key[span], value[span], softmax_scale, causal=is_causal)


@stand_in()
def compute_slot_mapping_kernel_impl(
    starts: Tensor, positions: Tensor, tables: Tensor, slots: Tensor, block_size: int
) -> None:
    bounds = starts.tolist()
    for row, (start, end) in enumerate(zip(bounds, bounds[1:])):
        span = positions[start:end]
        slots[start:end] = tables[row, span // block_size] * block_size + span % block_size
