"""Kernels for norms, rotary embeddings, activations and experts, and how experts are chosen."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .arguments import ANY, stand_in

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_new": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_fast": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_quick": lambda x: x * torch.sigmoid(1.702 * x),
    "relu2": lambda x: F.relu(x).square(),
}
OWN_ROUTING = ("use_grouped_topk", "custom_routing_function")
ONE_GROUP = {"use_grouped_topk": True, "num_expert_group": 1, "topk_group": 1}


@stand_in()
def rms_norm(out: Tensor, x: Tensor, weight: Tensor | None, epsilon: float) -> None:
    wide = x.float()
    normed = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).to(x.dtype)
    out.copy_(normed if weight is None else normed * weight)


@stand_in()
def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float) -> None:
    rms_norm(x, residual.add_(x), weight, epsilon)


@stand_in()
def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, table: Tensor, neox: bool
) -> None:
    cos, sin = table[positions.flatten()][:, None].chunk(2, -1)
    width = table.shape[-1]
    for states in (query, key):
        if states is None:
            continue
        turned = states.view(positions.numel(), -1, head_size)[..., :width]
        first, second = turned.chunk(2, -1) if neox else (turned[..., ::2], turned[..., 1::2])
        new_first, new_second = first * cos - second * sin, second * cos + first * sin
        first.copy_(new_first)
        second.copy_(new_second)


@stand_in()
def batched_rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    table: Tensor,
    neox: bool,
    width: int,
    offsets: Tensor,
) -> None:
    rotary_embedding(positions.flatten() + offsets.flatten(), query, key, head_size, table, neox)


def gated(activation: str, x: Tensor) -> Tensor:
    if activation == "swigluoai":  # Interleaved, clamped, and with a bias of one.
        gate, up = x[..., ::2].clamp(max=7), x[..., 1::2].clamp(-7, 7)
        return ACTIVATIONS["gelu_quick"](gate) * (up + 1)
    plain = activation.removesuffix("_no_mul")
    if plain not in ACTIVATIONS:
        raise NotImplementedError(f"the stand-ins have no activation {activation}")
    if plain != activation:
        return ACTIVATIONS[plain](x)
    gate, up = x.chunk(2, -1)
    return ACTIVATIONS[activation](gate) * up


def activation_kernels() -> dict[str, Callable[[Tensor, Tensor], Any]]:
    def plain(name: str) -> Callable[[Tensor, Tensor], Any]:
        return stand_in()(lambda out, x: out.copy_(ACTIVATIONS[name](x)))

    def with_gate(name: str) -> Callable[[Tensor, Tensor], Any]:
        return stand_in()(lambda out, x: out.copy_(gated(name, x)))

    return {
        **{name: plain(name) for name in ("gelu_new", "gelu_fast", "gelu_quick")},
        **{f"{name}_and_mul": with_gate(name) for name in ("silu", "gelu", "gelu_tanh")},
    }


@stand_in()
def prepack_moe_weight(weight: Tensor, packed: Tensor, isa: str) -> None:
    packed.copy_(weight)


@stand_in(isa=ANY)
def cpu_fused_moe(
    input: Tensor,
    w13: Tensor,
    w2: Tensor,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    topk_weights: Tensor,
    topk_ids: Tensor,
    act: str,
    out: Tensor | None = None,
    skip_weighted: bool = False,
) -> Tensor:
    total = torch.zeros(input.shape)
    for expert in topk_ids.unique().tolist():
        token, rank = (topk_ids == expert).nonzero(as_tuple=True)
        inner = F.linear(input[token], w13[expert], None if w13_bias is None else w13_bias[expert])
        outer = F.linear(
            gated(act, inner), w2[expert], None if w2_bias is None else w2_bias[expert]
        )
        weight = 1 if skip_weighted else topk_weights[token, rank, None]
        total.index_add_(0, token, outer.float() * weight)
    return total.to(input.dtype) if out is None else out.copy_(total)


@stand_in(is_padding=ANY)
def topk_softmax(
    weights: Tensor,
    experts: Tensor,
    rows: Tensor,
    logits: Tensor,
    renormalize: bool = False,
    bias: Tensor | None = None,
) -> None:
    """The bias counts in the choice of experts, and not in their weights."""
    scores = logits.float().softmax(-1)
    best = (scores if bias is None else scores + bias).topk(weights.shape[1]).indices
    chosen = scores.gather(1, best)
    weights.copy_(chosen / chosen.sum(-1, keepdim=True) if renormalize else chosen)
    experts.copy_(best)


@stand_in(inplace=ANY, global_num_experts=ANY, expert_map=None)
def fused_experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str = "silu",
    apply_router_weight_on_input: bool = False,
) -> Tensor:
    if apply_router_weight_on_input:  # Only ever with one expert a token.
        hidden_states = hidden_states * topk_weights.to(hidden_states.dtype)
    weights = (w1, w2, None, None, topk_weights, topk_ids)
    return cpu_fused_moe(hidden_states, *weights, activation, None, apply_router_weight_on_input)


def use_portable_experts(module: Any) -> None:
    if hasattr(module, "IPEXFusedMOE") and hasattr(module, "CPUFusedMOE"):
        module.IPEXFusedMOE = module.CPUFusedMOE
    if hasattr(module, "CPUFusedMOE") and not hasattr(module, "cpu_fused_moe"):
        complete_portable_experts(module)
    if hasattr(module, "select_experts"):
        select = module.select_experts

        def select_experts(*args: Any, **named: Any) -> Any:
            bias = named.get("e_score_correction_bias")
            if bias is not None and not any(map(named.get, OWN_ROUTING)):
                named.update(ONE_GROUP)
            return select(*args, **named)

        module.select_experts = select_experts


def complete_portable_experts(module: Any) -> None:
    """At first they had one activation and no biases."""
    call = module.CPUFusedMOE.__call__

    def call_with_biases(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(call).bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        layer, x, on_input = given["layer"], given["x"], given["apply_router_weight_on_input"]
        biases = [getattr(layer, name, None) for name in ("w13_bias", "w2_bias")]
        if given["activation"] == "silu" and biases[0] is None and not on_input:
            return call(*args, **kwargs)
        routing = given.keys() & inspect.signature(select).parameters.keys()
        weights, experts = module.select_experts(hidden_states=x, **{n: given[n] for n in routing})
        inputs = x * weights.to(x.dtype) if on_input else x, layer.w13_weight, layer.w2_weight
        return cpu_fused_moe(
            *inputs, *biases, weights, experts, given["activation"], None, on_input
        )

    select: Any = getattr(module, "select_experts", None)
    # Later ones hand the work to a kernel, with weights that they have packed for it.
    if select and not hasattr(module.CPUFusedMOE, "forward_torch"):
        module.CPUFusedMOE.__call__ = call_with_biases


def heed_routing_bias(module: Any) -> None:
    """Unlike the GPU's, the CPU's routers drop the bias unless the experts come in groups."""
    route = getattr(getattr(module, "CPURouter", None), "_compute_routing", None)
    if route is None:
        return

    def compute_routing(router: Any, *args: Any, **kwargs: Any) -> Any:
        is_biased = router.e_score_correction_bias is not None and router.scoring_func == "softmax"
        if is_biased and not any(getattr(router, name) for name in OWN_ROUTING):
            vars(router).update(ONE_GROUP)
        return route(router, *args, **kwargs)

    module.CPURouter._compute_routing = compute_routing


def route_experts_as_on_gpu(layer: Any) -> None:
    """Before vLLM had portable experts, its CPU path left routing and experts to Intel's code."""
    method = getattr(layer, "UnquantizedFusedMoEMethod", None)
    has_portable = Path(layer.__file__).with_name("cpu_fused_moe.py").exists()
    if method and hasattr(layer, "fused_experts") and not has_portable:
        layer.fused_experts = fused_experts
        method.forward_cpu = method.forward_native = method.forward_cuda
        method.process_weights_after_loading = lambda self, module: None
