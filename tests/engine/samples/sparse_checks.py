"""Hold each stand-in for sparse attention against its formula. Run in a release's environment."""

import math
import sys

import torch
import torch.nn.functional as F

sys.path.insert(0, sys.argv[1])
from vllm_compat_worker.standins.sparse import (
    blocks,
    compressed,
    experts,
    indexer,
    latent,
    streams,
    unrounded,
    zeroing,
)

torch.manual_seed(0)
same, randn = torch.testing.assert_close, torch.randn
LENGTH, HEADS, SIZE, BLOCK = 7, 4, 16, 4
POSITIONS, TABLES = torch.arange(LENGTH), torch.tensor([[2, 0]])
SLOTS = torch.tensor([8, 9, 10, 11, 0, 1, 2])
ANGLES = randn(LENGTH, 4)
TURNS = torch.cat([ANGLES.cos(), ANGLES.sin()], -1)


def ints(*values):
    return torch.tensor(values)


def rms(x, epsilon=0.1):
    return x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt()


def turn(x, angles=ANGLES, real=(0, 2, 4, 6), step=1):
    """Multiply by complex numbers, whose parts are the features `real` and those `step` on."""
    real, out = torch.tensor(real), x.clone()
    factor = torch.polar(torch.ones(()), angles).view(len(x), *[1] * (x.ndim - 2), -1)
    product = torch.complex(x[..., real], x[..., real + step]) * factor
    out[..., real], out[..., real + step] = product.real, product.imag
    return out


def turn_halves(x):
    return turn(x, real=(0, 1, 2, 3), step=4)


def turn_end(x, angles=ANGLES):
    return turn(x, angles, (8, 10, 12, 14))


def weigh(query, keys, values, sinks=None):
    powers = (query @ keys.T * 0.3).exp()
    return powers / (powers.sum(-1, True) + (0 if sinks is None else sinks.exp()[:, None])) @ values


def narrow_cache():
    return torch.zeros(3, BLOCK, SIZE + 4, dtype=torch.uint8)


def keys_in(cache, slots=SLOTS):
    return unrounded.read(cache.view(3 * BLOCK, -1)[slots], SIZE)


def check_scores():
    keys, query, weights = randn(LENGTH, SIZE), randn(LENGTH, HEADS, SIZE), randn(LENGTH, HEADS)
    exact, scales = indexer.per_token_group_quant_fp8(query, SIZE, use_ue8m0=True)
    same(exact * scales, query)
    right = torch.einsum("th,thk->tk", weights, torch.einsum("thd,kd->thk", query, keys).relu())
    padded = (
        torch.cat([keys, keys[:1] * 9]),
        (cache := narrow_cache()),
        F.pad(SLOTS, (0, 1), value=-1),
    )
    indexer.indexer_k_quant_and_cache(*padded, SIZE, "ue8m0")
    gathered = torch.zeros(2 + LENGTH, SIZE, dtype=torch.uint8)
    sequences = ints([1, 1], [2, 0]), ints(0, 2, 2 + LENGTH)
    indexer.cp_gather_indexer_k_quant_cache(cache, gathered, None, *sequences)
    spans = torch.full((LENGTH,), 2), POSITIONS + 3, LENGTH
    logits = indexer.fp8_fp4_mqa_logits((query, None), (gathered, None), weights, *spans)
    same(logits.tril(), right.tril())
    for lengths in (ints(LENGTH), ints([LENGTH - 1, LENGTH])):
        last = (query[None, -2:], None), cache[:, :, None], weights[-2:], lengths
        logits = indexer.fp8_fp4_paged_mqa_logits(*last, TABLES, None, LENGTH)
        same(logits.tril(LENGTH - 2), right.tril()[-2:])


def check_picks():
    logits, out = torch.tensor([[9.0, 1, 5, 3, 8], [2, 7, 4, 6, 9]]), torch.zeros(2, 3).long()
    indexer.top_k_per_row_prefill(logits, ints(1, 0), ints(3, 4), out, 2, 5, 1, 3)
    same(out, ints([1, 0, -1], [1, 3, 2]))
    indexer.top_k_per_row_decode(logits, 2, ints(5), out, 2, 5, 1, 3)
    same(out, ints([0, 2, 3], [4, 1, 3]))
    try:
        indexer.pick(torch.tensor([1.0, 0, 2, 0]), out[0])
    except NotImplementedError:
        return
    raise AssertionError("a tie was broken")


def check_latent_attention():
    places = ints([-1, 5, 0], [1, 6, -1]).int()
    rows, counts = latent.triton_convert_req_index_to_global_index(
        ints(1, 0), ints([2, 0], [1, 3]), places, BLOCK, 5, return_valid_counts=True
    )
    assert (rows.tolist(), counts.tolist()) == ([[16, 5, -1], [11, 2, -1]], [2, 2])
    query, cache, sinks = randn(2, HEADS, SIZE), randn(20, SIZE), randn(HEADS)
    out = latent.sparse_latent_attention(query, cache, rows, 12, 0.3, sinks)
    same(out[1], weigh(query[1], cache[[11, 2]], cache[[11, 2], :12], sinks))


def check_latent_inputs():
    query, state, key, rotary = (randn(LENGTH, size) for size in (SIZE, SIZE, SIZE, 8))
    weights, heads, shares = randn(4, SIZE), randn(LENGTH, HEADS, SIZE), randn(LENGTH, HEADS)
    for interleaved, turn_index in ((True, turn), (False, turn_halves)):
        cache, index_cache = torch.zeros(3, BLOCK, SIZE + 8), narrow_cache()
        picked, outs = torch.zeros(LENGTH, 2), (torch.empty_like(state), torch.empty_like(rotary))
        own = query, weights[0], 0.1, state, weights[1], 0.1, rotary, TURNS
        index = key, *weights[2:], 0.1, TURNS, picked
        caches = SLOTS, SLOTS.flip(0), index_cache, cache
        normed = latent.fused_norm_rope(POSITIONS, *own, *index, *caches, True, interleaved, *outs)
        same(normed, rms(query) * weights[0])
        same(cache.flatten(0, 1)[SLOTS], torch.cat([rms(state) * weights[1], turn(rotary)], -1))
        right = turn_index(rms(key - key.mean(-1, True)) * weights[2] + weights[3])
        same(keys_in(index_cache, SLOTS.flip(0)), right)
        assert (picked == -1).all()
        inputs = heads[..., :8], TURNS, heads, TURNS, None, None, shares, 2, 3
        got = latent.fused_q(POSITIONS, *inputs, True, interleaved)
        same(got, (turn_index(heads), shares * 6, turn(heads[..., :8])))


def check_compression():
    weight = randn(SIZE)
    for halves in (1, 2):
        values, gates = randn(2, LENGTH, halves * SIZE)
        bias, states = randn(3, halves * SIZE), torch.zeros(3, BLOCK, 2 * halves * SIZE)
        compressed.save_partial_states_cpu(values, gates, bias, POSITIONS, states, SLOTS)
        seen = POSITIONS[:, None] + torch.arange(1 - 3 * halves, 1)
        windows, cache = SLOTS[seen].masked_fill(seen < 0, -1), narrow_cache().flatten(1)
        rest = weight, 0.1, TURNS, cache, BLOCK, 3
        compressed.compress_norm_rope_store_cpu(states, windows, POSITIONS, SLOTS, *rest)
        assert not keys_in(cache)[[0, 1, 3, 4, 6]].any()
        for start in (0, 3):
            parts = [(t, slice(-SIZE, None)) for t in range(start, start + 3)]
            parts += [(t, slice(SIZE)) for t in range(start) if halves == 2]
            powers = [(gates[t, half] + bias[t % 3, half]).exp() for t, half in parts]
            mean = sum(p * values[part] for p, part in zip(powers, parts, strict=True)) / sum(
                powers
            )
            right = turn_end(rms(mean)[None] * weight, ANGLES[[start]])
            same(keys_in(cache)[[start + 2]], right)


def check_compressed_attention():
    query, keys, sinks = randn(LENGTH, HEADS, SIZE), randn(LENGTH, SIZE), randn(HEADS)
    near, far, groups = narrow_cache().flatten(1), narrow_cache(), randn(LENGTH, SIZE)
    inputs = query, keys, POSITIONS, near, SLOTS, TURNS, HEADS, 0.1, BLOCK
    same(compressed.fused_qnorm_rope_kv_insert_cpu(*inputs), turn_end(rms(query)))
    unrounded.write(far, groups, SLOTS)
    out = torch.empty(2, HEADS, SIZE)
    caches = near, ints([8, -1], [11, 0]), BLOCK, far.flatten(1), ints([-1, -1], [2, -1]), BLOCK
    compressed.flash_mla_with_kvcache_cpu(out, query[:2], *caches, sinks, 0.3)
    for token, seen in enumerate(
        [turn_end(keys)[:1], torch.cat([turn_end(keys)[3:5], groups[6:]])]
    ):
        same(out[token], weigh(query[token], seen, seen, sinks))
    got = compressed.fused_indexer_q_rope_quant(POSITIONS, query, TURNS, keys, 2, 3)
    same(got, (turn_end(query), keys * 6))
    weight = randn(6, 2 * SIZE)
    got = compressed.project_output(turn_end(query), POSITIONS, TURNS, weight, 2)
    same(got, F.linear(query.flatten(1), torch.block_diag(*weight.chunk(2))))


def check_streams():
    x, weight, scales, bias = randn(5, 3, SIZE), randn(15, 3 * SIZE) / 7, randn(3), randn(15)
    mixes = rms(x.flatten(1)) @ weight.T
    merged, after, across = streams.hc_pre_fused_cpu(x, weight, scales, bias, 3, 2, 0.1, 0.01)
    shares = (mixes[:, :3] * scales[0] + bias[:3]).sigmoid() + 0.01
    same(merged, (shares[..., None] * x).sum(1))
    same(streams.hc_head_fused_cpu(x, weight[:3], scales[:1], bias[:3], 0.01, 0.1), merged)
    same(after, 2 * (mixes[:, 3:6] * scales[1] + bias[3:6]).sigmoid())
    right = (mixes[:, 6:] * scales[2] + bias[6:]).view(5, 3, 3).softmax(2) + 0.01
    for axis in (1, 2, 1):
        right = right / (right.sum(axis, True) + 0.01)
    same(across, right)
    right = torch.einsum("tij,tid->tjd", across, x) + torch.einsum("tj,td->tjd", after, merged)
    same(streams.hc_post_fused_cpu(merged, x, after, across), right)


def check_experts():
    x, logits, bias = randn(5, 8), randn(5, 4), torch.tensor([0, 9, 0, 5.0])
    weights, chosen = experts.biased_topk_cpu(x, logits, bias, 2, True, "sqrtsoftplus", 0, 3, True)
    assert chosen.tolist() == [[1, 3]] * 5
    same(weights, 3 * F.normalize(logits[:, [1, 3]].exp().log1p().sqrt(), 1))
    same(experts.hash_topk_cpu(logits, chosen, 2, "sqrtsoftplus", 0, 4, 3), (weights, chosen))
    up, down = randn(4, 12, 8), randn(4, 8, 6)
    inner = torch.einsum("kio,to->tki", up[[1, 3]], x)
    states = F.silu(1.7 * inner[..., :6].clamp(max=1)) / 1.7 * (inner[..., 6:].clamp(-1, 1) + 0.5)
    right = torch.einsum("koi,tki,tk->to", down[[1, 3]], states, weights)
    same(experts.clamped_experts(x, up, down, weights, chosen, 1, 1.7, 0.5), right)


def check_blocks():
    x, residual, weights = randn(5, SIZE), randn(5, SIZE), randn(4, SIZE)
    total = x + residual
    normed, _ = blocks.gemma_rmsnorm_mxfp8(x, weights[0], 0.1, residual, mxfp8=False)
    same((normed, residual), (rms(total) * (1 + weights[0]), total))
    projected = randn(LENGTH, 11, SIZE)
    *turned, values = (projected[:, part] for part in ([0, 1, 2, 3], [4, 5], [8, 9], [10], [6, 7]))
    query, keys, asks, offers = (
        turn_halves(rms(x) * (1 + w)) for x, w in zip(turned, weights, strict=True)
    )
    cache, index_cache = torch.zeros(3, 2, BLOCK, 2 * SIZE), torch.zeros(3, BLOCK, SIZE)
    outs = torch.empty(LENGTH, 4 * SIZE), torch.empty(LENGTH, 2 * SIZE)
    dense = projected.flatten(1), *weights[:2], TURNS, POSITIONS, 4, 2, 8, 0.1
    sparse = *weights[2:], 2, SLOTS, SLOTS, cache, index_cache, BLOCK
    blocks.fused_minimax_m3_qknorm_rope_kv_insert(*dense, *sparse, *outs)
    same(outs, (query.flatten(1), asks.flatten(1)))
    # The last three tokens, in blocks of two. Each picks its own block and one more.
    batch = TABLES, ints(0, 3), ints(LENGTH), ints(4)
    picked, out = torch.zeros(2, 3, 2).long(), torch.empty(3, 4, SIZE)
    scores = blocks.minimax_m3_index_score(2, asks[4:], index_cache, *batch)
    blocks.minimax_m3_index_topk(2, scores, ints(0, 3), ints(4), 3, 2, 0, 1, picked)
    blocks.minimax_m3_sparse_attn(2, query[4:], cache, picked, *batch, 3, 2, 0.3, out)
    for token, head in ((token, head) for token in (4, 5, 6) for head in (0, 1)):
        products = offers[: token // 2 * 2, 0] @ asks[token, head]
        same(scores[head, token - 4, : token // 2], F.max_pool1d(products[None], 2)[0])
        wanted = {int(products.argmax()) // 2, token // 2}
        seen = [t for t in range(token + 1) if math.floor(t / 2) in wanted]
        own = slice(2 * head, 2 * head + 2)
        same(out[token - 4, own], weigh(query[token, own], keys[seen, head], values[seen, head]))
    again, last = torch.zeros(2, 2, 2).long(), torch.empty(2, 4, SIZE)
    batch = TABLES, ints(LENGTH)
    blocks.minimax_m3_index_decode(
        2, asks[5:], index_cache, *batch, LENGTH, 2, 0, 1, 2, 2, 2, again
    )
    blocks.minimax_m3_sparse_attn_decode(2, query[5:], cache, again, *batch, 2, 0.3, last, 2)
    same(last, out[1:])


def check_zeroing():
    cache, right = torch.ones(2, 4, 5), torch.ones(2, 4, 5)
    addresses = ints(*(segment.data_ptr() for segment in cache))
    zeroing.zero_kv_blocks(addresses, ints(5, 5), ints(3, 4), ints(0, 2), BLOCK_SIZE=8)
    right[0, [0, 2], :3] = right[1, [0, 2], :4] = 0
    same(cache, right)


def check_all():
    for name, check in list(globals().items()):
        if name.startswith("check_") and check is not check_all:
            torch.manual_seed(0)
            check()


if __name__ == "__main__":
    check_all()
