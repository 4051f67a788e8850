"""Several residual streams that each layer mixes, as in DeepSeek-V4."""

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
