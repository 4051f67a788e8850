"""Hand vLLM the stand-ins for sparse attention."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..hooks import Hook
from . import compressed, indexer, latent, streams

# The CPU platform's own for latent attention. Short prompts span several.
BLOCK_SIZE = 16


def replacing(*kernels: Callable[..., Any]) -> Hook:
    """A hook that replaces those of a module's functions that have the kernels' names."""

    def replace(module: Any) -> None:
        vars(module).update({k.__name__: k for k in kernels if hasattr(module, k.__name__)})

    return replace


@functools.cache
def has_portable_backend() -> bool:
    """Whether the release has a backend that leaves only one kernel to the platform."""
    package = Path(importlib.import_module("vllm").__path__[0])
    source = package / "v1/attention/backends/mla/xpu_mla_sparse.py"
    return source.exists() and "def _forward_mqa_kernel(" in source.read_text()


def if_portable(hook: Hook) -> Hook:
    """Other releases keep their own refusal of sparse attention."""
    return lambda module: hook(module) if has_portable_backend() else None


def offer_backend(module: Any) -> None:
    platform = module.CpuPlatform
    choose, update = platform.get_attn_backend_cls, platform.check_and_update_config

    def get_attn_backend_cls(
        cls: Any, selected_backend: Any, attn_selector_config: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not (attn_selector_config.use_sparse and attn_selector_config.use_mla):
            return choose(selected_backend, attn_selector_config, *args, **kwargs)
        if attn_selector_config.kv_cache_dtype not in (None, "auto"):
            raise NotImplementedError("the stand-ins have no sparse attention with such a cache")
        from .backend import SparseLatentBackend

        return f"{SparseLatentBackend.__module__}.{SparseLatentBackend.__name__}"

    def schedule_as_on_gpu(cls: Any, vllm_config: Any) -> None:
        """The platform gives up chunks and shared prefixes for a backend that is not used here."""
        scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
        chunks = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens
        prefixes = cache.enable_prefix_caching
        if not hasattr(getattr(vllm_config.model_config, "hf_text_config", None), "index_topk"):
            return update(vllm_config)  # type: ignore[no-any-return]
        cache.enable_prefix_caching = False
        update(vllm_config)
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens = chunks
        cache.enable_prefix_caching = prefixes

    platform.get_attn_backend_cls = classmethod(get_attn_backend_cls)
    platform.check_and_update_config = classmethod(schedule_as_on_gpu)


def supply_cpu_kernels(ops: Any) -> None:
    replacing(
        compressed.compress_norm_rope_store_cpu,
        compressed.fused_qnorm_rope_kv_insert_cpu,
        compressed.save_partial_states_cpu,
        streams.biased_topk_cpu,
        streams.hash_topk_cpu,
        streams.hc_head_fused_cpu,
        streams.hc_post_fused_cpu,
        streams.hc_pre_fused_cpu,
    )(ops)
    # The two differ only in how they round.
    ops.compress_norm_rope_store_indexer_cpu = compressed.compress_norm_rope_store_cpu


def index_as_on_gpu(module: Any) -> None:
    replacing(indexer.fp8_fp4_mqa_logits, indexer.fp8_fp4_paged_mqa_logits)(module)
    module.SparseAttnIndexer.forward_cpu = module.SparseAttnIndexer.forward_cuda
    workspace = importlib.import_module("vllm.v1.worker.workspace")

    def current_workspace_manager() -> Any:
        """Only the GPU's worker sets one up."""
        if not workspace.is_workspace_manager_initialized():
            workspace.init_workspace_manager(torch.device("cpu"))
        return workspace.current_workspace_manager()

    module.current_workspace_manager = current_workspace_manager


def allow_small_blocks(module: Any) -> None:
    sizes = [module.MultipleOf(BLOCK_SIZE)]
    backend = module.DeepseekV32IndexerBackend
    backend.get_supported_kernel_block_sizes = staticmethod(lambda *args, **kwargs: sizes)


def share_picks_without_streams(module: Any) -> None:
    """Of the CPU's two dummy streams, only the one in torch's place can wait for an event."""
    module.current_stream = lambda: torch.Stream()


def choose_gpu_model(package: Any) -> None:
    """The package gives the CPU a generic model, which no GPU runs."""
    model = importlib.import_module(f"{package.__name__}.nvidia.model").DeepseekV32ForCausalLM
    package.DeepseekV32ForCausalLM = package.GlmMoeDsaForCausalLM = model


def keep_full_precision(module: Any) -> None:
    """Around these kernels, the CPU's DeepSeek-V4 rounds to FP8 and bfloat16 in any dtype."""

    def project(layer: Any, heads: Tensor, positions: Tensor) -> Any:
        weight = module._dequant_linear_weight(layer.wo_a)
        table, groups = layer.rotary_emb.cos_sin_cache, layer.n_local_groups
        return layer.wo_b(compressed.project_output(heads, positions, table, weight, groups))

    def keep_weight(layer: Any) -> None:
        layer.wo_a._cpu_skip_gemm_dispatch = True

    torch.ops._C.flash_mla_with_kvcache_cpu = compressed.flash_mla_with_kvcache_cpu
    module._fused_indexer_q_rope_quant_cpu = compressed.fused_indexer_q_rope_quant
    module.DeepseekV4CPUAttention._o_proj = project
    module.DeepseekV4CPUAttention._wrap_wo_a_process_weights_after_loading = keep_weight


exact_queries = replacing(indexer.per_token_group_quant_fp8)

HOOKS: dict[str, Hook] = {
    name: if_portable(hook)
    for name, hook in {
        "vllm._cpu_ops": supply_cpu_kernels,
        "vllm._custom_ops": replacing(
            indexer.cp_gather_indexer_k_quant_cache,
            indexer.indexer_k_quant_and_cache,
            indexer.top_k_per_row_decode,
            indexer.top_k_per_row_prefill,
        ),
        "vllm.model_executor.layers.sparse_attn_indexer": index_as_on_gpu,
        "vllm.model_executor.models.deepseek_v2": exact_queries,
        "vllm.models.deepseek_v32": choose_gpu_model,
        "vllm.models.deepseek_v32.common.kernels": replacing(
            latent.fused_norm_rope, latent.fused_q
        ),
        "vllm.models.deepseek_v4.cpu.cpu_sparse": keep_full_precision,
        "vllm.models.hy_v4.nvidia.attention": exact_queries,
        "vllm.platforms.cpu": offer_backend,
        "vllm.v1.attention.backends.mla.index_group": share_picks_without_streams,
        "vllm.v1.attention.backends.mla.indexer": allow_small_blocks,
        "vllm.v1.attention.backends.mla.sparse_utils": replacing(
            latent.triton_convert_req_index_to_global_index
        ),
    }.items()
}
