"""The gated delta rule, one token at a time, under the names of flash-linear-attention."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .arguments import ANY, stand_in
from .batches import spans
from .state_space import widened

Result = tuple[Tensor, Tensor]


def delta_rule(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float
) -> Tensor:
    """Carry one sequence's `state` forward in place. The rest are [tokens, heads, ...].

    `g` is the logarithm of the decay, for each head or for each channel of its keys.
    """
    # Releases differ in the order of a state's axes. A square one is only ever read here.
    if state.shape[1:] != (v.shape[-1], k.shape[-1]):
        state = state.transpose(1, 2)
    q, k = (x.float().repeat_interleave(v.shape[1] // x.shape[1], 1)[:, :, None] for x in (q, k))
    now, out = state.float(), torch.empty(v.shape)
    decay, beta = widened(g, 3).exp()[:, :, None], widened(beta, 3)
    for token in range(len(v)):
        now = now * decay[token]
        surprise = beta[token] * (v[token] - (now * k[token]).sum(-1))
        now = now + surprise[..., None] * k[token]
        out[token] = (now * q[token]).sum(-1) * scale
    state.copy_(now)
    return out


def unit(x: Tensor) -> Tensor:
    return x.float() * torch.rsqrt(x.float().square().sum(-1, keepdim=True) + 1e-6)


def log_decay(a: Tensor, A_log: Tensor, dt_bias: Tensor) -> Tensor:
    return -A_log.float().exp() * F.softplus(a.float() + dt_bias)


@stand_in(inplace_final_state=True, num_accepted_tokens=None)
def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    initial_state: Tensor,
    cu_seqlens: Tensor | None,
    ssm_state_indices: Tensor | None,
    use_qk_l2norm_in_kernel: bool,
) -> Result:
    """The inputs are [batch, tokens, heads, ...]. The states change in place."""
    starts = torch.arange(len(v) + 1) * v.shape[1] if cu_seqlens is None else cu_seqlens
    if use_qk_l2norm_in_kernel:
        q, k = unit(q), unit(k)
    inputs, out = [x.flatten(0, 1) for x in (q, k, v, g, beta)], v.new_zeros(v.shape)
    for row, span in enumerate(spans(starts)):
        slot = row if ssm_state_indices is None else int(ssm_state_indices[row])
        if slot >= 0:
            q, k, v, g, beta = (x[span] for x in inputs)
            factor = k.shape[-1] ** -0.5 if scale is None else scale
            out.flatten(0, 1)[span] = delta_rule(initial_state[slot], q, k, v, g, beta, factor)
    return out, initial_state


@stand_in(
    **dict.fromkeys(("output_final_state", "chunk_indices", "chunk_offsets"), ANY),
    **dict.fromkeys(("core_attn_out", "checkpoint_state", "checkpoint_offsets"), None),
    head_first=False,
)
def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    use_qk_l2norm_in_kernel: bool,
) -> Result:
    count = len(v) if cu_seqlens is None else len(cu_seqlens) - 1
    if initial_state is None:
        initial_state = torch.zeros(count, *v.shape[2:], k.shape[-1])
    rest = initial_state.float().clone(), cu_seqlens, None, use_qk_l2norm_in_kernel
    result: Result = fused_recurrent_gated_delta_rule(q, k, v, g, beta, scale, *rest)
    return result


@stand_in(
    beta=1.0, threshold=20.0, inplace_final_state=True, num_accepted_tokens=None, is_kda=False
)
def fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,
    a: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    initial_state: Tensor,
    cu_seqlens: Tensor | None,
    ssm_state_indices: Tensor | None,
    use_qk_l2norm_in_kernel: bool,
    beta_scale: float = 1.0,
) -> Result:
    # The gates may have further tokens, of sequences that are not updated here.
    a, b = (x.flatten(0, -2)[: v.shape[:2].numel()].reshape(v.shape[:3]) for x in (a, b))
    gates = log_decay(a, A_log, dt_bias), b.float().sigmoid() * beta_scale
    rest = initial_state, cu_seqlens, ssm_state_indices, use_qk_l2norm_in_kernel
    result: Result = fused_recurrent_gated_delta_rule(q, k, v, *gates, scale, *rest)
    return result


@stand_in()
def fused_recurrent_gated_delta_rule_packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool,
) -> Result:
    """One token of each sequence, with its queries, keys and values in one row."""
    heads, value_size, key_size = initial_state.shape[1:]
    keys, v = mixed_qkv[:, None].tensor_split([-heads * value_size], -1)
    q, k = keys.unflatten(-1, (-1, key_size)).chunk(2, -2)
    inputs = A_log, a, b, dt_bias, q, k, v.unflatten(-1, (heads, value_size)), scale
    rest = initial_state, None, ssm_state_indices, use_qk_l2norm_in_kernel
    return out.copy_(fused_sigmoid_gating_delta_rule_update(*inputs, *rest)[0]), initial_state


def kda_gates(
    raw_g: Tensor, raw_beta: Tensor, A_log: Tensor, bias: Tensor | None, lower_bound: float | None
) -> Result:
    """Kimi's delta attention has a decay for each channel, which may have a bound."""
    g = raw_g.float() if bias is None else raw_g.float() + bias.view(raw_g.shape[-2:])
    rate = A_log.float().exp().view(-1, 1)
    g = -rate * F.softplus(g) if lower_bound is None else lower_bound * (rate * g).sigmoid()
    return g, raw_beta.float().sigmoid()


@stand_in(output_final_state=ANY, checkpoint_state=None, checkpoint_offsets=None)
def chunk_kda_with_fused_gate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    raw_g: Tensor,
    raw_beta: Tensor,
    A_log: Tensor,
    g_bias: Tensor | None,
    scale: float | None,
    initial_state: Tensor | None,
    use_qk_l2norm_in_kernel: bool,
    cu_seqlens: Tensor | None,
    lower_bound: float | None = None,
    out: Tensor | None = None,
) -> Result:
    gates = kda_gates(raw_g, raw_beta, A_log, g_bias, lower_bound)
    rest = scale, initial_state, cu_seqlens, use_qk_l2norm_in_kernel
    result, states = chunk_gated_delta_rule(q, k, v, *gates, *rest)
    return result if out is None else out.copy_(result), states


@stand_in()
def fused_recurrent_kda_packed_decode(
    mixed_qkv: Tensor,
    raw_g: Tensor,
    raw_beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    lower_bound: float | None,
    initial_state: Tensor,
    state_indices: Tensor,
    scale: float | None = None,
    out: Tensor | None = None,
) -> Result:
    q, k, v = mixed_qkv[None].unflatten(-1, (3, len(A_log), -1)).unbind(2)
    gates = kda_gates(raw_g, raw_beta, A_log, dt_bias, lower_bound)
    rest = scale, initial_state, torch.arange(len(mixed_qkv) + 1), state_indices, True
    result, states = fused_recurrent_gated_delta_rule(q, k, v, *gates, *rest)
    return result if out is None else out.copy_(result), states
