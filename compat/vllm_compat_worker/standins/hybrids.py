"""Hand the stand-ins for recurrent layers to the modules in which releases keep those kernels."""

from __future__ import annotations

import functools
import inspect
from typing import Any
from unittest import mock

from . import convolution, delta_rule, first_engine, state_space
from .hooks import Hook, replacing
from .views import hide_cpu_platform, keep_tensors_on_cpu

LAYERS, MODELS = "vllm.model_executor.layers", "vllm.model_executor.models"
LINEAR_ATTENTION = (f"{LAYERS}.fla.ops", "vllm.third_party.flash_linear_attention.ops")
KDA = "vllm.models.kimi_k3.nvidia.ops.third_party.kda"
SMALLEST_BLOCK = 16


def replace_chunked_scan(module: Any) -> None:
    """Unless the release has put its CPU kernel beneath these two."""
    inner = getattr(module, "_mamba_chunk_scan_combined_fwd", None)
    if getattr(inner, "__module__", None) == module.__name__:
        scans = state_space.mamba_chunk_scan_combined, state_space.mamba_chunk_scan_combined_varlen
        replacing(*scans)(module)


def run_delta_net_as_on_gpu(module: Any) -> None:
    """The CPU has a path of its own through this layer, which takes only bfloat16."""
    hide_cpu_platform(module)
    for layer in vars(module).values():
        if isinstance(layer, type) and hasattr(layer, "_warmup_prefill_kernels"):
            layer._warmup_prefill_kernels = lambda *args, **kwargs: None
            _refuse_scaled_beta(layer)


def _refuse_scaled_beta(layer: Any) -> None:
    """transformers saves such a layer's convolutions in wrong parts, which vLLM cannot load."""
    create = layer.__init__

    @functools.wraps(create)
    def create_unscaled(self: Any, *args: Any, **kwargs: Any) -> None:
        create(self, *args, **kwargs)
        if getattr(self, "beta_scale", 1) != 1:
            raise NotImplementedError("the stand-ins do not cover a delta net with a scaled beta")

    layer.__init__ = create_unscaled


def define_without_a_driver(autotuner: Any) -> None:
    """One Triton looks for a GPU as soon as a tuned kernel is defined, whatever it is told."""
    create = autotuner.Autotuner.__init__
    if "do_bench" in inspect.signature(create).parameters:
        untimed = {"do_bench": lambda *args, **kwargs: [0.0]}
        autotuner.Autotuner.__init__ = functools.partialmethod(create, **untimed)


def leave_convolutions_unpacked(module: Any) -> None:
    """Their weights are kept in linear layers, which the CPU prepares for its own kernels."""
    prepare: Any = getattr(module, "dispatch_cpu_unquantized_gemm", None)

    def prepare_matrices(layer: Any, *args: Any, **kwargs: Any) -> None:
        if layer.weight.ndim != 3:
            prepare(layer, *args, **kwargs)

    if prepare:
        module.dispatch_cpu_unquantized_gemm = prepare_matrices


def allow_hybrid_caches(module: Any) -> None:
    """Lift the refusals that concern only the CPU's own kernels."""
    update: Any = getattr(module.CpuPlatform, "check_and_update_config", None)
    if update is None:
        return

    @functools.wraps(update.__func__)
    def update_for_hybrids(cls: Any, vllm_config: Any) -> None:
        model, cache = vllm_config.model_config, vllm_config.cache_config
        graphs: Any = getattr(vllm_config, "compilation_config", None)
        # Recurrent layers size their buffers by this, which only a GPU's platform sets.
        if getattr(graphs, "max_capture_size", 0) is None:
            graphs.max_capture_size = 0
        # A block has grown to hold a state, and larger blocks need Intel's extension.
        has_grown = getattr(model, "is_hybrid", False) and (cache.block_size or 0) > SMALLEST_BLOCK
        if has_grown and hasattr(module, "find_spec"):
            with mock.patch.object(module, "find_spec", return_value=True):
                update(vllm_config)
        else:
            update(vllm_config)

    module.CpuPlatform.check_and_update_config = classmethod(update_for_hybrids)


def take_grown_blocks(module: Any) -> None:
    """The CPU's kernel for latent attention takes one size of block, and its stand-in takes any."""
    backend = getattr(module, "CPUMLABackend", None)
    if hasattr(backend, "supports_block_size"):
        module.CPUMLABackend.supports_block_size = classmethod(lambda cls, size: True)


DELTA_RULES = {
    "chunk": replacing(delta_rule.chunk_gated_delta_rule),
    "fused_recurrent": replacing(
        delta_rule.fused_recurrent_gated_delta_rule,
        delta_rule.fused_recurrent_gated_delta_rule_packed_decode,
    ),
    "fused_sigmoid_gating": replacing(delta_rule.fused_sigmoid_gating_delta_rule_update),
    "layernorm_guard": keep_tensors_on_cpu,
}
HOOKS: dict[str, Hook] = {
    "triton.runtime.autotuner": define_without_a_driver,
    "vllm.platforms.cpu": allow_hybrid_caches,
    "vllm.v1.attention.backends.mla.cpu_mla": take_grown_blocks,
    "vllm.worker.cpu_model_runner": first_engine.pass_inner_state,
    "vllm.worker.cpu_pooling_model_runner": first_engine.pass_inner_state_for_pooling,
    "vllm.worker.cpu_worker": first_engine.allow_empty_cache,
    f"{KDA}.chunk": replacing(delta_rule.chunk_kda_with_fused_gate),
    f"{KDA}.fused_recurrent": replacing(delta_rule.fused_recurrent_kda_packed_decode),
    f"{LAYERS}.mamba.gdn.qwen_gdn_linear_attn": run_delta_net_as_on_gpu,
    f"{LAYERS}.mamba.gdn_linear_attn": run_delta_net_as_on_gpu,
    f"{LAYERS}.mamba.mamba2_metadata": first_engine.accept_cpu_metadata,
    f"{LAYERS}.mamba.ops.causal_conv1d": replacing(
        convolution.causal_conv1d_fn, convolution.causal_conv1d_update
    ),
    f"{LAYERS}.mamba.ops.layernorm_gated": keep_tensors_on_cpu,
    f"{LAYERS}.mamba.ops.mamba_ssm": replacing(
        state_space.selective_scan_fn, state_space.selective_state_update
    ),
    f"{LAYERS}.mamba.ops.ssd_combined": replace_chunked_scan,
    f"{LAYERS}.utils": leave_convolutions_unpacked,
    f"{MODELS}.constant_size_cache": keep_tensors_on_cpu,
    f"{MODELS}.mamba_cache": keep_tensors_on_cpu,
    **{f"{ops}.{name}": hook for ops in LINEAR_ATTENTION for name, hook in DELTA_RULES.items()},
}
