"""The routers and the clamped experts that models with sparse attention have brought."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..arguments import stand_in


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


@stand_in()
def clamped_experts(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    weights: Tensor,
    experts: Tensor,
    limit: float,
    slope: float,
    offset: float,
) -> Tensor:
    """A slope of 1 and an offset of 0 give SwiGLU, within the limit."""
    total = torch.zeros(x.shape)
    for expert in experts.unique().tolist():
        token, rank = (experts == expert).nonzero(as_tuple=True)
        gate, linear = F.linear(x[token], up[expert]).chunk(2, -1)
        gate, linear = gate.clamp(max=limit), linear.clamp(-limit, limit)
        outer = F.linear(gate * torch.sigmoid(slope * gate) * (linear + offset), down[expert])
        total.index_add_(0, token, outer.float() * weights[token, rank, None])
    return total.to(x.dtype)
