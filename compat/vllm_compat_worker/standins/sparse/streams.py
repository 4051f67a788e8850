"""The rest of DeepSeek-V4: several residual streams that each layer mixes, and its routers."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..arguments import stand_in
from .latent import normalized


def _mixes(streams: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return F.linear(normalized(streams.flatten(1), epsilon), weight)


def _merged(streams: Tensor, gates: Tensor, floor: float) -> Tensor:
    return torch.einsum("ts,tsd->td", gates.sigmoid() + floor, streams.float()).to(streams.dtype)


@stand_in()
def hc_pre_fused_cpu(
    streams: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor,
    count: int,
    rounds: int,
    epsilon: float,
    floor: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """A layer's input, each stream's share of its output, and the streams' shares of each other."""
    sizes = [count, count, count * count]
    mixes = _mixes(streams, weight, epsilon) * scales.repeat_interleave(torch.tensor(sizes)) + bias
    before, after, across = mixes.split(sizes, -1)
    across = across.reshape(-1, count, count).softmax(-1) + floor
    # Sinkhorn's rounds, of which the softmax was the first half.
    for axis in [-2, *[-1, -2] * (rounds - 1)]:
        across = across / (across.sum(axis, keepdim=True) + floor)
    return _merged(streams, before, floor), 2 * after.sigmoid(), across


@stand_in()
def hc_post_fused_cpu(output: Tensor, streams: Tensor, after: Tensor, across: Tensor) -> Tensor:
    mixed = across.transpose(1, 2) @ streams.float()
    return (mixed + after[..., None] * output[:, None]).to(streams.dtype)


@stand_in()
def hc_head_fused_cpu(
    streams: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, floor: float, epsilon: float
) -> Tensor:
    return _merged(streams, _mixes(streams, weight, epsilon) * scale + bias, floor)


def _affinities(logits: Tensor, scoring: str, shared_experts: int) -> Tensor:
    if scoring != "sqrtsoftplus" or shared_experts:
        raise NotImplementedError(f"the stand-ins have no such router with {scoring}")
    return F.softplus(logits.float()).sqrt()


@stand_in()
def biased_topk_cpu(
    states: Tensor,
    logits: Tensor,
    bias: Tensor,
    count: int,
    renormalize: bool,
    scoring: str,
    shared_experts: int,
    factor: float,
    applies_factor: bool,
) -> tuple[Tensor, Tensor]:
    """The bias only steers the choice."""
    scores = _affinities(logits, scoring, shared_experts)
    experts = (scores + bias).topk(count).indices
    weights = scores.gather(1, experts)
    weights = weights / weights.sum(-1, keepdim=True) if renormalize else weights
    return weights * (factor if applies_factor else 1), experts.int()


@stand_in()
def hash_topk_cpu(
    logits: Tensor,
    experts: Tensor,
    count: int,
    scoring: str,
    shared_experts: int,
    all_experts: int,
    factor: float,
) -> tuple[Tensor, Tensor]:
    """The token's id has chosen the experts."""
    weights = _affinities(logits, scoring, shared_experts).gather(1, experts.long())
    return weights / weights.sum(-1, keepdim=True) * factor, experts.int()
