"""The short causal convolution that comes before a recurrent layer, or in its place."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .arguments import ANY, stand_in
from .batches import sequences


def convolve(
    state: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | bool | None
) -> Tensor:
    """One sequence, as [channels, tokens]. `state` has the inputs before it, and is moved on."""
    if activation not in (None, False, True, "silu", "swish"):
        raise NotImplementedError(f"the stand-in for convolutions has no activation {activation}")
    width = weight.shape[1]
    inputs = torch.cat([state[:, : width - 1].float(), x.float()], 1)
    state[:, : width - 1] = inputs[:, x.shape[1] :]
    out = (inputs.unfold(1, width, 1) * weight[:, None]).sum(-1)
    if bias is not None:
        out += bias[:, None]
    return F.silu(out) if activation else out


@stand_in()
def causal_conv1d_update_cpu_vec(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | bool | None,
    slots: Tensor | None,
    starts: Tensor | None,
    padding: int,
) -> Tensor:
    """`x` is [sequences, channels], or [sequences, channels, tokens]."""
    if starts is not None and (starts.diff() > 1).any():
        raise NotImplementedError("the stand-in for a convolution's update has no draft tokens")
    out = x.clone()
    for row, tokens in enumerate(out if out.ndim == 3 else out[..., None]):
        slot = row if slots is None else int(slots[row])
        if slots is None or slot != padding:
            tokens.copy_(convolve(states[slot], tokens, weight, bias, activation))
    return out


@stand_in(metadata=ANY, validate_data=ANY, block_size_to_align=ANY)
def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor | None,
    has_initial_state: Tensor | None,
    activation: str | bool | None,
    pad_slot_id: int = -1,
) -> Tensor:
    """`x` is [channels, tokens]."""
    out = x.clone()
    rows = conv_states, query_start_loc, cache_indices, has_initial_state, pad_slot_id
    for span, state in sequences(*rows):
        out[:, span] = convolve(state, x[:, span], weight, bias, activation)
    return out


@stand_in(metadata=ANY, validate_data=ANY, max_query_len=ANY, num_accepted_tokens=None)
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | bool | None,
    conv_state_indices: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    pad_slot_id: int = -1,
) -> Tensor:
    """The result takes the place of `x`."""
    slots = conv_state_indices, query_start_loc, pad_slot_id
    return x.copy_(causal_conv1d_update_cpu_vec(x, conv_state, weight, bias, activation, *slots))
