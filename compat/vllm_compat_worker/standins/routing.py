"""Have the CPU choose each token's experts as the GPU does."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from .layers import fused_experts, topk_softmax

OWN_ROUTING = ("use_grouped_topk", "custom_routing_function")
ONE_GROUP = {"use_grouped_topk": True, "num_expert_group": 1, "topk_group": 1}


def use_portable_experts(module: Any) -> None:
    if hasattr(module, "IPEXFusedMOE") and hasattr(module, "CPUFusedMOE"):
        module.IPEXFusedMOE = module.CPUFusedMOE
    if hasattr(module, "select_experts"):
        select = module.select_experts

        def select_experts(*args: Any, **named: Any) -> Any:
            bias = named.get("e_score_correction_bias")
            if bias is not None and not any(map(named.get, OWN_ROUTING)):
                named.update(ONE_GROUP)
            return select(*args, **named)

        module.select_experts = select_experts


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
        torch.ops._moe_C.topk_softmax = topk_softmax
        layer.fused_experts = fused_experts
        method.forward_cpu = method.forward_native = method.forward_cuda
        method.process_weights_after_loading = lambda self, module: None
