"""Hold each stand-in against torch's own function, or its formula. Run in a release's environment."""

import math
import sys
import types

import torch
import torch.nn.functional as F

sys.path.insert(0, sys.argv[1])
from vllm_compat_worker.standins import attention, latent, layers, sdpa

torch.manual_seed(0)
same = torch.testing.assert_close
HEADS, KEY_HEADS, SIZE, BLOCK, LENGTH = 4, 2, 16, 4, 7
QUERY, KEYS, VALUES = (torch.randn(LENGTH, n, SIZE) for n in (HEADS, KEY_HEADS, KEY_HEADS))
TABLE = torch.tensor([[2, 0]])
SLOTS = torch.tensor([8, 9, 10, 11, 0, 1, 2])
LENGTHS, STARTS = torch.tensor([LENGTH]), torch.tensor([0, LENGTH])
AHEAD = torch.arange(LENGTH) - torch.arange(LENGTH)[:, None]
CAUSAL = torch.zeros(LENGTH, LENGTH).masked_fill(AHEAD > 0, -math.inf)


def by_torch(mask=CAUSAL, keys=KEYS, values=VALUES):
    spread = (x.repeat_interleave(HEADS // x.shape[1], 1) for x in (QUERY, keys, values))
    inputs = (x.transpose(0, 1) for x in spread)
    return F.scaled_dot_product_attention(*inputs, attn_mask=mask, scale=0.3).transpose(0, 1)


def filled(write):
    caches = [torch.zeros(3, KEY_HEADS, BLOCK, SIZE) for _ in range(2)]
    write(KEYS, VALUES, *caches, SLOTS)
    return caches


def check_first_engine_attention():
    """reshape_and_cache paged_attention_v1"""
    caches = torch.zeros(3, KEY_HEADS, 2, BLOCK, 8), torch.zeros(3, KEY_HEADS, SIZE, BLOCK)
    attention.reshape_and_cache(KEYS, VALUES, *caches, SLOTS, "auto", 1.0, 1.0)
    out, slopes = torch.empty(1, HEADS, SIZE), torch.rand(HEADS)
    sizes = KEY_HEADS, 0.3, TABLE, LENGTHS, BLOCK, LENGTH
    attention.paged_attention_v1(out, QUERY[-1:], *caches, *sizes, slopes, "auto")
    same(out, by_torch(CAUSAL + slopes.view(-1, 1, 1) * AHEAD)[-1:])


def check_ipex_attention():
    """IpexPagedAttention varlen_attention"""
    ipex, out = attention.IpexPagedAttention, torch.empty_like(QUERY)
    caches = filled(ipex.reshape_and_cache)
    ipex.flash_attn_varlen_func(out, QUERY, *caches, STARTS, STARTS, 7, 7, 0.3, True, TABLE, None)
    same(out, by_torch())
    last = torch.empty_like(QUERY[-1:])
    rest = None, 0.3, TABLE, LENGTHS, BLOCK, LENGTH, None
    ipex.single_query_cached_kv_attention(last, QUERY[-1:], *caches, *rest)
    same(last, by_torch()[-1:])
    attention.varlen_attention(QUERY, KEYS, VALUES, out, STARTS, 0.3, False)
    same(out, by_torch(None))


def check_cpu_attention():
    """cpu_attn_reshape_and_cache cpu_attention_with_kv_cache"""

    def attend(window=-1, softcap=0, sinks=None):
        out, caches = torch.empty_like(QUERY), filled(attention.cpu_attn_reshape_and_cache)
        rest = STARTS, LENGTHS, 0.3, True, None, window, TABLE, softcap, sinks
        attention.cpu_attention_with_kv_cache(QUERY, *caches, out, *rest)
        return out

    same(attend(), by_torch())
    for window in (3, (2, 0)):
        same(attend(window), by_torch(CAUSAL.masked_fill(AHEAD < -2, -math.inf)))
    scores = torch.einsum("qhd,khd->hqk", QUERY, KEYS.repeat_interleave(2, 1)) * 0.3
    same(attend(softcap=2), by_torch(CAUSAL + 2 * torch.tanh(scores / 2) - scores))
    # A sink is a further key with that score, and a value of zero.
    sinks = torch.randn(HEADS)
    mask = torch.cat([CAUSAL.expand(HEADS, -1, -1), sinks.view(-1, 1, 1).expand(-1, LENGTH, 1)], -1)
    padded = (F.pad(x, (0, 0, 0, 0, 0, 1)) for x in (KEYS, VALUES))
    same(attend(sinks=sinks), by_torch(mask, *padded))


def check_latent_attention():
    """concat_and_cache_mla mla_decode_kvcache"""
    cache, out = torch.zeros(3, BLOCK, SIZE), torch.empty(1, HEADS, 12)
    attention.concat_and_cache_mla(KEYS[:, 0, :12], KEYS[:, 0, 12:], cache, SLOTS, "auto", 1.0)
    attention.mla_decode_kvcache(out, QUERY[-1:], cache, 0.3, TABLE, LENGTHS)
    same(out, by_torch(keys=KEYS[:, :1], values=KEYS[:, :1, :12])[-1:])


def check_latent_attention_of_the_gpu():
    """flash_attn_varlen_func decode_attention_fwd"""
    twice, starts = (x.repeat(2, 1, 1) for x in (QUERY, KEYS, VALUES)), torch.tensor([0, 7, 14])
    got = latent.flash_attn_varlen_func(*twice, starts, starts, 0.3, True)
    same(got, by_torch().repeat(2, 1, 1))
    caches = (x.transpose(1, 2) for x in filled(attention.cpu_attn_reshape_and_cache))
    out = torch.empty(1, HEADS, SIZE)
    latent.decode_attention_fwd(QUERY[-1:], *caches, out, TABLE, LENGTHS, 0.3)
    same(out, by_torch()[-1:])


def check_latent_attention_of_kimi():
    """fused_kimi_k3_mla_key_concat_kv_cache_insert
    fused_kimi_k3_mla_decode_q_concat_kv_cache_insert"""
    entries, out = KEYS[:, 0], torch.empty_like(QUERY)
    compressed, shared = entries[:, :12], entries[:, 12:]
    caches = torch.zeros(2, 3, BLOCK, SIZE)
    inputs = QUERY, QUERY[..., :12], shared, compressed, out, caches[0], SLOTS
    latent.fused_kimi_k3_mla_key_concat_kv_cache_insert(*inputs, BLOCK, None, None)
    same((out[..., :12], out[:, -1, 12:]), (QUERY[..., :12], shared))
    inputs = QUERY[..., :12], QUERY[..., 12:], compressed, shared, out, caches[1], SLOTS
    latent.fused_kimi_k3_mla_decode_q_concat_kv_cache_insert(*inputs, BLOCK, None, None)
    same(out, QUERY)
    same(caches.flatten(1, 2)[:, SLOTS], entries.expand(2, -1, -1))


def check_options_of_each_layer():
    """complete_attention"""

    class TorchSDPABackendImpl:
        def __init__(self, sliding_window, logits_soft_cap=None):
            self.scale, self.alibi_slopes = 0.3, None

        def _run_sdpa_forward(self):
            raise AssertionError

        def forward(self, attn_metadata):
            whole, last = torch.empty_like(QUERY), torch.empty_like(QUERY[-1:])
            self._run_sdpa_forward(whole, QUERY, KEYS, VALUES, attn_metadata, "decoder")
            ipex = attention.IpexPagedAttention
            rest = None, 0.3, TABLE, LENGTHS, BLOCK, LENGTH, None
            caches = filled(ipex.reshape_and_cache)
            ipex.single_query_cached_kv_attention(last, QUERY[-1:], *caches, *rest)
            return whole, last

    backend, batch = TorchSDPABackendImpl, types.SimpleNamespace(seq_lens=[LENGTH])
    sdpa.complete_attention(types.SimpleNamespace(__name__=__name__, TorchSDPABackendImpl=backend))
    sinks = torch.randn(HEADS)
    for layer, right in (
        (backend(3), by_torch(CAUSAL.masked_fill(AHEAD < -2, -math.inf))),
        (backend(None), by_torch()),
        (backend(None, 2), attention.attend(QUERY, KEYS, VALUES, 0.3, softcap=2)),
        (backend(None, sinks=sinks), attention.attend(QUERY, KEYS, VALUES, 0.3, sinks=sinks)),
    ):
        same(layer.forward(batch), (right, right[-1:]))


def check_slots():
    """compute_slot_mapping_kernel_impl"""
    slots = torch.empty_like(SLOTS)
    attention.compute_slot_mapping_kernel_impl(STARTS, torch.arange(LENGTH), TABLE, slots, BLOCK)
    same(slots, SLOTS)


def check_norms():
    """rms_norm fused_add_rms_norm"""
    x, residual, weight, out = (
        torch.randn(3, 8),
        torch.randn(3, 8),
        torch.randn(8),
        torch.empty(3, 8),
    )
    layers.rms_norm(out, x, weight, 0.1)
    same(out, F.rms_norm(x, [8], weight, 0.1))
    total = x + residual
    layers.fused_add_rms_norm(x, residual, weight, 0.1)
    same((x, residual), (F.rms_norm(total, [8], weight, 0.1), total))


def check_rotation():
    """rotary_embedding batched_rotary_embedding"""
    angles, positions = torch.rand(20, 4) * 6, torch.arange(LENGTH)
    table, turn = torch.cat([angles.cos(), angles.sin()], -1), torch.exp(1j * angles[3:10, None])
    for is_neox, real, imaginary in (
        (True, range(4), range(4, 8)),
        (False, [0, 2, 4, 6], [1, 3, 5, 7]),
    ):
        turned, right = torch.complex(QUERY[..., real], QUERY[..., imaginary]) * turn, QUERY.clone()
        right[..., real], right[..., imaginary] = turned.real, turned.imag
        query, key = QUERY.flatten(1).clone(), QUERY.flatten(1).clone()
        offsets = torch.full([LENGTH], 3)
        layers.batched_rotary_embedding(positions, query, key, SIZE, table, is_neox, 8, offsets)
        same((query, key), (right.flatten(1), right.flatten(1)))


def check_activations():
    """activation_kernels"""
    from transformers.activations import ACT2FN

    x = torch.randn(3, 8) * 3
    spelt = {"gelu_quick": "quick_gelu", "gelu_tanh": "gelu_pytorch_tanh"}
    for name, kernel in layers.activation_kernels().items():
        plain = name.removesuffix("_and_mul")
        activate = ACT2FN[spelt.get(plain, plain)]
        right = activate(x) if name == plain else activate(x[:, :4]) * x[:, 4:]
        kernel(out := torch.empty_like(right), x)
        same(out, right)


def check_experts():
    """prepack_moe_weight cpu_fused_moe topk_softmax fused_experts"""
    x, logits = torch.randn(5, 8), torch.randn(5, 4)
    up, down, packed = torch.randn(4, 12, 8), torch.randn(4, 8, 6), torch.empty(4, 12, 8)
    weights, experts = torch.empty(5, 2), torch.empty(5, 2, dtype=torch.long)
    layers.topk_softmax(weights, experts, None, logits, True, torch.tensor([0.0, 9, 0, 5]))
    same(experts, torch.tensor([[1, 3]] * 5))
    same(weights, logits[:, [1, 3]].softmax(-1))
    layers.topk_softmax(weights, experts, None, logits)
    same(experts, logits.argsort(-1, descending=True)[:, :2])
    same(weights, logits.softmax(-1).gather(1, experts))
    layers.prepack_moe_weight(up, packed, "vec")
    inner = torch.einsum("tkio,to->tki", up[experts], x)
    gate, linear = inner[..., ::2].clamp(max=7), inner[..., 1::2].clamp(-7, 7)
    hidden = {
        "swigluoai": gate * torch.sigmoid(1.702 * gate) * (linear + 1),
        "relu2_no_mul": inner[..., :6].relu() ** 2,
        "silu": F.silu(inner[..., :6]) * inner[..., 6:],
    }
    for name, states in hidden.items():
        right = torch.einsum("tkoi,tki,tk->to", down[experts], states, weights)
        first = packed[:, :6] if name.endswith("_no_mul") else packed
        got = layers.cpu_fused_moe(x, first, down, None, None, weights, experts, name)
        same(got, right, atol=1e-4, rtol=1e-4)
    same(layers.fused_experts(x, up, down, weights, experts, inplace=True), got)


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
        print(check.__doc__)
