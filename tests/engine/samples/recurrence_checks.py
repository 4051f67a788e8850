"""Hold the stand-ins for recurrent layers against closed forms. Run in a release's environment.

Each batch has two sequences. One goes on from a state, as in a chunked prefill, and one is new.
"""

import functools
import sys

import torch
import torch.nn.functional as F

sys.path.insert(0, sys.argv[1])
from vllm_compat_worker.standins import convolution, delta_rule, state_space

torch.manual_seed(0)
same = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)
LENGTH, SEEN, HEADS, GROUPS, SIZE, STATE = 9, 3, 4, 2, 5, 6
# The rest of a sequence, and then all of it but the last token.
TOKENS = [*range(SEEN, LENGTH - 1), *range(LENGTH - 1)]
STARTS = torch.tensor([0, LENGTH - 1 - SEEN, len(TOKENS)])
SLOTS, HAS_STATE, LAST = torch.tensor([2, 1]), torch.tensor([True, False]), [-1, -1]


def cache_with(state):
    """The new sequence's slot has something left over."""
    cache = torch.randn(4, *state.shape)
    cache[2] = state
    return cache


def check_convolution():
    """causal_conv1d_fn causal_conv1d_update causal_conv1d_update_cpu_vec"""
    x, weight, bias = torch.randn(SIZE, LENGTH), torch.randn(SIZE, 4), torch.randn(SIZE)
    plain = F.conv1d(F.pad(x, (3, 0)), weight[:, None], bias, groups=SIZE)
    for activation, right in ((None, plain), ("silu", F.silu(plain))):
        cache = cache_with(x[:, :SEEN])
        rest = cache, STARTS, SLOTS, HAS_STATE, activation
        same(convolution.causal_conv1d_fn(x[:, TOKENS], weight, bias, *rest), right[:, TOKENS])
        last, untouched = x.T[[-1, -1, 0]], cache[[0, 3]]
        slots = torch.tensor([2, 1, -1])
        convolution.causal_conv1d_update(last, cache, weight, bias, activation, slots)
        same(last[:2], right.T[LAST])
        same((cache[1], cache[[0, 3]]), (x[:, -3:], untouched))


def by_sums(x, dt, A, B, C, D, z):
    """Outputs and states of a scan, as sums over earlier tokens. `dt` and `A` have every axis."""
    B, C = (y.repeat_interleave(x.shape[1] // y.shape[1], 1) for y in (B, C))
    total = (dt[..., None] * A).cumsum(0)
    earlier = torch.ones(LENGTH, LENGTH).tril()[..., None, None, None]
    decay = (total[:, None] - total).clamp(max=0).exp() * earlier
    states = torch.einsum("tshpn,shp,shn->thpn", decay, dt * x, B)
    return (torch.einsum("thpn,thn->thp", states, C) + D * x) * F.silu(z), states


def check_mamba2():
    """mamba_chunk_scan_fwd_cpu mamba_chunk_scan_combined_varlen mamba_chunk_scan_combined
    selective_state_update_cpu"""
    x, z = torch.randn(2, LENGTH, HEADS, SIZE)
    B, C = torch.randn(2, LENGTH, GROUPS, STATE)
    raw, A, (D, bias) = torch.randn(LENGTH, HEADS), -torch.rand(HEADS), torch.randn(2, HEADS)
    dt = F.softplus(raw + bias).clamp(0.2, 1.5)
    right, states = by_sums(x, dt[..., None], A[:, None, None], B, C, D[:, None], z)
    first = torch.stack([states[SEEN - 1], torch.zeros_like(states[0])])

    inputs = x[None, TOKENS], raw[None, TOKENS], A, B[None, TOKENS], C[None, TOKENS], 4, STARTS
    rest = D, z[None, TOKENS], bias, first, True, (0.2, 1.5)
    got = state_space.mamba_chunk_scan_combined(*inputs, *rest)
    same(got, (right[None, TOKENS], states[[-2, -2]]))

    out, between = torch.empty_like(x[TOKENS]), torch.empty(3, *states.shape[1:])
    inputs = x[TOKENS], dt[TOKENS], A, B[TOKENS], C[TOKENS], D, z[TOKENS], STARTS
    chunks = torch.tensor([0, 5, 9, 13])
    state_space.mamba_chunk_scan_fwd_cpu(out, first, *inputs, between, chunks)
    same((out, first, between), (right[TOKENS], states[[-2, -2]], states[[-2, 3, -2]]))

    cache, out = cache_with(states[-2]), torch.zeros(2, HEADS, SIZE)
    inputs = x[LAST], dt[LAST], A, B[LAST], C[LAST], D, z[LAST], None, False
    slots, padding = (torch.tensor([2, 0]), torch.tensor([3, 0])), cache[0].clone()
    state_space.selective_state_update_cpu(cache, *inputs, *slots, 0, out)
    same((out[0], cache[3], cache[2], cache[0]), (right[-1], states[-1], states[-2], padding))


def check_mamba():
    """selective_scan_fn selective_state_update"""
    (x, raw, z), (B, C) = torch.randn(3, LENGTH, SIZE), torch.randn(2, LENGTH, STATE)
    A, (D, bias) = -torch.rand(SIZE, STATE), torch.randn(2, SIZE)
    one_head = x[:, None], F.softplus(raw + bias)[:, None], A, B[:, None], C[:, None], D, z[:, None]
    right, states = (y[:, 0] for y in by_sums(*one_head))
    cache = cache_with(states[SEEN - 1])
    inputs = x[TOKENS].T, cache, raw[TOKENS].T, A, B[TOKENS].T, C[TOKENS].T, D, z[TOKENS].T
    got = state_space.selective_scan_fn(*inputs, bias, True, STARTS, SLOTS, HAS_STATE)
    same(got.T, right[TOKENS])
    inputs = x[LAST], raw[LAST], A, B[LAST], C[LAST], D, z[LAST], bias, True
    same(state_space.selective_state_update(cache, *inputs, SLOTS), right[LAST])
    same(cache[SLOTS], states[LAST])


def by_matrices(q, k, v, g, beta):
    """S = S diag(decay) (I - beta k k') + beta v k', and o = S q. `g` has a value a channel."""
    q, k = (F.normalize(y, dim=-1).repeat_interleave(HEADS // y.shape[1], 1) for y in (q, k))
    states = [torch.zeros(HEADS, v.shape[-1], STATE)]
    for n in range(LENGTH):
        key, value, rate = k[n, :, None], v[n, ..., None], beta[n, :, None, None]
        kept = g[n].exp().diag_embed() @ (torch.eye(STATE) - rate * key.mT @ key)
        states.append(states[-1] @ kept + rate * value @ key)
    states = torch.stack(states[1:])
    return torch.einsum("thvk,thk->thv", states, q) / STATE**0.5, states


def check_gated_delta_rule():
    """chunk_gated_delta_rule fused_recurrent_gated_delta_rule
    fused_sigmoid_gating_delta_rule_update fused_recurrent_gated_delta_rule_packed_decode"""
    (q, k), v = torch.randn(2, LENGTH, GROUPS, STATE), torch.randn(LENGTH, HEADS, SIZE)
    (a, b), (A_log, bias) = torch.randn(2, LENGTH, HEADS), torch.randn(2, HEADS) - 1
    g = -A_log.exp() * F.softplus(a + bias)
    by_channel = g[..., None].expand(-1, -1, STATE)
    right, states = by_matrices(q, k, v, by_channel, b.sigmoid())
    first = torch.stack([states[SEEN - 1], torch.zeros_like(states[0])])
    inputs = [y[None, TOKENS] for y in (q, k, v, g, b.sigmoid())]
    for order in (lambda state: state, lambda state: state.mT):
        got = delta_rule.chunk_gated_delta_rule(*inputs, None, order(first), STARTS, True)
        same(got, (right[None, TOKENS], order(states[[-2, -2]])))

    cache, out = cache_with(states[-2]), torch.empty(1, 1, HEADS, SIZE)
    inputs = torch.cat([y[-1:].flatten(1) for y in (q, k, v)], 1), a[-1:], b[-1:], A_log, bias
    rest = STATE**-0.5, cache, out, SLOTS[:1], True
    delta_rule.fused_recurrent_gated_delta_rule_packed_decode(*inputs, *rest)
    same((out[0, 0], cache[2]), (right[-1], states[-1]))

    right, states = by_matrices(q, k, v, by_channel, 2 * b.sigmoid())
    inputs = A_log, a[[-1, 0]], b[[-1, 0]], bias, q[None, -1:], k[None, -1:], v[None, -1:], None
    rest = cache_with(states[-2]), torch.tensor([0, 1]), SLOTS, True, 2.0
    out, cache = delta_rule.fused_sigmoid_gating_delta_rule_update(*inputs, *rest)
    same((out[0, 0], cache[2]), (right[-1], states[-1]))


def check_kimi_delta_attention():
    """chunk_kda_with_fused_gate fused_recurrent_kda_packed_decode"""
    q, k, v, raw = torch.randn(4, LENGTH, HEADS, STATE)
    b, A_log, bias = torch.randn(LENGTH, HEADS), torch.randn(HEADS), torch.randn(HEADS, STATE)
    rate = A_log.exp()[:, None]
    gates = {None: -rate * F.softplus(raw + bias), -2: -2 * torch.sigmoid(rate * (raw + bias))}
    for bound, g in gates.items():
        right, states = by_matrices(q, k, v, g, b.sigmoid())
        first = torch.stack([states[SEEN - 1], torch.zeros_like(states[0])])
        inputs = [y[None, TOKENS] for y in (q, k, v, raw, b)]
        rest = A_log, bias.flatten(), None, first, True, STARTS, bound
        got = delta_rule.chunk_kda_with_fused_gate(*inputs, *rest)
        same(got, (right[None, TOKENS], states[[-2, -2]]))
        inputs = torch.cat([y[-1:].flatten(1) for y in (q, k, v)], 1), raw[None, -1:], b[None, -1:]
        rest = A_log, bias.flatten(), bound, cache_with(states[-2]), SLOTS
        out, cache = delta_rule.fused_recurrent_kda_packed_decode(*inputs, *rest)
        same((out[0, 0], cache[2]), (right[-1], states[-1]))


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
        print(check.__doc__)
