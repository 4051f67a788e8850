"""Hand vLLM the stand-ins for sparse attention."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...sizes.sparse import BLOCK_DIVISOR
from ..hooks import Hook
from . import blocks, compressed, experts, indexer, latent, streams, zeroing

# The CPU platform's own for latent attention. Short prompts span several.
BLOCK_SIZE = 16
OFFSET_SWIGLU = "swigluoai_uninterleave"


def substituting(*kernels: Callable[..., Any]) -> Hook:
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
    substituting(
        compressed.compress_norm_rope_store_cpu,
        compressed.fused_qnorm_rope_kv_insert_cpu,
        compressed.save_partial_states_cpu,
        experts.biased_topk_cpu,
        experts.hash_topk_cpu,
        streams.hc_head_fused_cpu,
        streams.hc_post_fused_cpu,
        streams.hc_pre_fused_cpu,
    )(ops)
    # The two differ only in how they round.
    ops.compress_norm_rope_store_indexer_cpu = compressed.compress_norm_rope_store_cpu


def index_as_on_gpu(module: Any) -> None:
    substituting(indexer.fp8_fp4_mqa_logits, indexer.fp8_fp4_paged_mqa_logits)(module)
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


def refuse_pooled_keys(module: Any) -> None:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("the stand-ins have no indexer that pools its keys")

    module.SparseAttnIndexerKpool.__init__ = refuse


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


def clamp_experts(module: Any) -> None:
    """Unlike a GPU's, the CPU's experts drop the limit on their activation."""
    kind = module.CPUUnquantizedExperts
    apply, supports = kind.apply, kind._supports_activation

    def apply_with_limit(self: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(apply).bind(self, *args, **kwargs).arguments
        terms, activation = self.activation_config, given["activation"].value
        if terms.clamp_limit is None or activation not in ("silu", OFFSET_SWIGLU):
            return apply(self, *args, **kwargs)  # type: ignore[no-any-return]
        if self.w1_bias is not None or given["apply_router_weight_on_input"]:
            raise NotImplementedError("the stand-ins have no such experts with a limit")
        tensors = (given[n] for n in ("hidden_states", "w1", "w2", "topk_weights", "topk_ids"))
        shape = (1, 0) if activation == "silu" else (terms.alpha, terms.beta)
        given["output"].copy_(experts.clamped_experts(*tensors, terms.clamp_limit, *shape))

    kind.apply = apply_with_limit
    kind._supports_activation = staticmethod(lambda a: a.value == OFFSET_SWIGLU or supports(a))


def supply_block_kernels(package: Any) -> None:
    indexing = importlib.import_module(f"{package.__name__}.common.indexer")
    attending = importlib.import_module(f"{package.__name__}.common.sparse_attention")
    start = indexing.MiniMaxM3Indexer.__init__

    def start_exact(self: Any, **given: Any) -> None:
        start(self, **given)
        cache = self.index_cache
        if cache.dtype == torch.bfloat16:  # Whatever the model's dtype is.
            cache.dtype = cache.query_dtype = torch.get_default_dtype()
        # vLLM's kernels have one size built in, which shrinks as a miniature's config does.
        size = attending.SPARSE_BLOCK_SIZE
        size //= BLOCK_DIVISOR if given["sparse_block_size"] <= BLOCK_DIVISOR else 1
        for module, kernel in (
            (indexing, blocks.minimax_m3_index_decode),
            (indexing, blocks.minimax_m3_index_score),
            (indexing, blocks.minimax_m3_index_topk),
            (attending, blocks.minimax_m3_sparse_attn),
            (attending, blocks.minimax_m3_sparse_attn_decode),
        ):
            setattr(module, kernel.__name__, functools.partial(kernel, size))

    indexing.MiniMaxM3Indexer.__init__ = start_exact


def forgo_fused_projection(ops: Any) -> None:
    """The module needs a GPU's libraries, and serves only quantized weights."""
    ops.dense_gemm1_mxfp8 = SimpleNamespace(can_fuse_gemm1=lambda *layers: False)


exact_queries = substituting(indexer.per_token_group_quant_fp8)

HOOKS: dict[str, Hook] = {
    name: if_portable(hook)
    for name, hook in {
        "vllm._cpu_ops": supply_cpu_kernels,
        "vllm._custom_ops": substituting(
            blocks.fused_minimax_m3_qknorm_rope_kv_insert,
            indexer.cp_gather_indexer_k_quant_cache,
            indexer.indexer_k_quant_and_cache,
            indexer.top_k_per_row_decode,
            indexer.top_k_per_row_prefill,
        ),
        "vllm.model_executor.layers.fused_moe.experts.cpu_moe": clamp_experts,
        "vllm.model_executor.layers.sparse_attn_indexer": index_as_on_gpu,
        "vllm.model_executor.models.deepseek_v2": exact_queries,
        "vllm.models.deepseek_v32": choose_gpu_model,
        "vllm.models.deepseek_v32.common.kernels": substituting(
            latent.fused_norm_rope, latent.fused_q
        ),
        "vllm.models.deepseek_v4.cpu.cpu_sparse": keep_full_precision,
        "vllm.models.glm5next.sparse_indexer": refuse_pooled_keys,
        "vllm.models.hy_v4.nvidia.attention": exact_queries,
        "vllm.models.minimax_m3": supply_block_kernels,
        "vllm.models.minimax_m3.nvidia.ops": forgo_fused_projection,
        "vllm.models.minimax_m3.nvidia.ops.norm_mxfp8": substituting(blocks.gemma_rmsnorm_mxfp8),
        "vllm.platforms.cpu": offer_backend,
        "vllm.v1.attention.backends.mla.index_group": share_picks_without_streams,
        "vllm.v1.attention.backends.mla.indexer": allow_small_blocks,
        "vllm.v1.attention.backends.mla.sparse_utils": substituting(
            latent.triton_convert_req_index_to_global_index
        ),
        "vllm.v1.worker.utils": zeroing.zero_quickly,
    }.items()
}
