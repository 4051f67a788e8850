"""Steer vLLM onto its own CPU platform and hand it the stand-in kernels."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from . import absent, attention, convolution, latent, layers, sampling, sdpa, state_space
from .hooks import AfterImport, Hook, replace_by_argument_names, replacing, supply_module
from .hybrids import HOOKS as HYBRID_HOOKS
from .sparse.install import HOOKS as SPARSE_HOOKS
from .triton_kernels import interpreting

CPU_SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",
    "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",  # Or each import compiles C++.
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "all",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_TARGET_DEVICE": "cpu",
}

installed_version = importlib.metadata.version


def install() -> None:
    """Call before vLLM is imported. No installed file changes."""
    os.environ.update(CPU_SETTINGS)
    importlib.metadata.version = version_of_cpu_build
    # As in a CPU build: vLLM copes with its absence, but not with its missing driver.
    sys.modules["vllm.cumem_allocator"] = None  # type: ignore[assignment]
    meet_through_files()
    forbid_fallback_to_missing_engine()
    tables = HOOKS, ATTENTION_HOOKS, HYBRID_HOOKS, SPARSE_HOOKS, interpreting.HOOKS, sampling.HOOKS
    sys.meta_path.insert(0, AfterImport(*tables))
    sys.meta_path.append(absent.Finder())


def version_of_cpu_build(distribution_name: str) -> str:
    """Releases without platform plugins choose the platform by their own version."""
    found = installed_version(distribution_name)
    # Only vLLM is told: to a client, 0.11.0+cpu lies beyond "<=0.11.0".
    asker = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
    return found.partition("+")[0] + "+cpu" if distribution_name == asker == "vllm" else found


def choose_cpu_plugin(platforms: Any) -> None:
    if hasattr(platforms, "builtin_platform_plugins"):
        platforms.builtin_platform_plugins = {"cpu": lambda: "vllm.platforms.cpu.CpuPlatform"}
        # Here "+cpu" would switch Triton off for lack of a CPU compiler.
        importlib.metadata.version = installed_version


def meet_through_files() -> None:
    """torch's TCP rendezvous listens on every interface, and one process does not need it."""
    initialize = torch.distributed.init_process_group

    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("world_size") == 1 and kwargs.get("init_method"):
            kwargs["init_method"] = f"file://{tempfile.mkdtemp()}/rendezvous"
        return initialize(*args, **kwargs)

    torch.distributed.init_process_group = init_process_group


def forbid_fallback_to_missing_engine() -> None:
    """Once V0 has lost its CPU worker, falling back to V0 only hides the real refusal."""
    package = importlib.util.find_spec("vllm")
    if package and package.origin:
        if not Path(package.origin).with_name("worker").joinpath("cpu_worker.py").exists():
            os.environ["VLLM_USE_V1"] = "1"


def adjust_cpu_platform(module: Any) -> None:
    platform = module.CpuPlatform
    platform.import_kernels = classmethod(lambda cls: None)
    update: Any = getattr(platform, "check_and_update_config", None)

    def stay_in_process(cls: Any, vllm_config: Any) -> None:
        """Some releases start a further process only to bind its threads."""
        parallel = vllm_config.parallel_config
        was_alone = parallel.distributed_executor_backend == "uni"
        update(vllm_config)
        if was_alone and os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING") == "0":
            parallel.distributed_executor_backend = "uni"

    if update and Path(module.__file__).parents[1].joinpath("utils/ompmultiprocessing.py").exists():
        platform.check_and_update_config = classmethod(stay_in_process)


def register_kernels(ops: Any) -> None:
    kernels: dict[str, Any] = layers.activation_kernels()
    for kernel in (
        attention.compute_slot_mapping_kernel_impl,
        attention.mla_decode_kvcache,
        attention.paged_attention_v1,
        convolution.causal_conv1d_update_cpu_vec,
        latent.fused_kimi_k3_mla_decode_q_concat_kv_cache_insert,
        latent.fused_kimi_k3_mla_key_concat_kv_cache_insert,
        layers.batched_rotary_embedding,
        layers.fused_add_rms_norm,
        layers.prepack_moe_weight,
        layers.rms_norm,
        layers.rotary_embedding,
        state_space.mamba_chunk_scan_fwd_cpu,
        state_space.selective_state_update_cpu,
    ):
        kernels[kernel.__name__] = kernel
    for name in ("get_scheduler_metadata", "init_cpu_memory_env", "init_cpu_threads_env"):
        kernels[name] = lambda *args: None
    for name, function in kernels.items():
        setattr(torch.ops._C, name, function)
    torch.ops._C_utils.init_cpu_threads_env = kernels["init_cpu_threads_env"]
    torch.ops._C_cache_ops.reshape_and_cache = attention.reshape_and_cache
    torch.ops._C_cache_ops.concat_and_cache_mla = attention.concat_and_cache_mla
    torch.ops._moe_C.topk_softmax = layers.topk_softmax
    torch.ops._C_cpu.mla_decode_kvcache = attention.mla_decode_kvcache
    replace_by_argument_names(ops, attention.cpu_attention_with_kv_cache)
    replace_by_argument_names(ops, attention.cpu_attn_reshape_and_cache)
    replace_by_argument_names(ops, layers.cpu_fused_moe)


def supply_ipex_attention(backend: Any) -> None:
    # At first this backend borrowed the first engine's, and that one's choice of kernels.
    borrowed = sys.modules.get("vllm.attention.ops.ipex_attn")
    chooser: Any = backend if hasattr(backend, "_use_ipex") else borrowed
    if chooser is not None:
        name = "intel_extension_for_pytorch.llm.modules"
        chooser.ipex_modules = supply_module(name, PagedAttention=attention.IpexPagedAttention)
        chooser._use_ipex = True
    if borrowed is not None and chooser is borrowed:
        for user in (backend, sys.modules["vllm.attention.backends.torch_sdpa"]):
            vars(user)["PagedAttention"] = chooser._IPEXPagedAttention


def supply_ipex_prefill(module: Any) -> None:
    if hasattr(module, "ipex_ops"):
        module.ipex_ops.varlen_attention = staticmethod(attention.varlen_attention)


def waive_fast_allocators(module: Any) -> None:
    """The worker may insist on two preloaded libraries, which only speed its kernels up."""
    start = module.CPUWorker.init_device
    if "libtcmalloc" in start.__code__.co_consts:
        module.CPUWorker.init_device = mock.patch.dict(
            os.environ, LD_PRELOAD="libtcmalloc libiomp"
        )(start)


def inspect_models_in_process(registry: Any) -> None:
    # A new interpreter would lack the stand-ins, and would import everything again.
    registry._run_in_subprocess = lambda function: function()


HOOKS: dict[str, Hook] = {
    "vllm._cpu_ops": register_kernels,
    "vllm._custom_ops": register_kernels,
    "vllm._ipex_ops": supply_ipex_prefill,
    "vllm.model_executor.layers.fused_moe.cpu_fused_moe": layers.use_portable_experts,
    "vllm.model_executor.layers.fused_moe.layer": layers.route_experts_as_on_gpu,
    "vllm.model_executor.layers.fused_moe.router.cpu_router": layers.heed_routing_bias,
    "vllm.model_executor.models.registry": inspect_models_in_process,
    "vllm.platforms": choose_cpu_plugin,
    "vllm.platforms.cpu": adjust_cpu_platform,
    "vllm.v1.attention.backends.cpu_attn": supply_ipex_attention,
    "vllm.v1.worker.cpu_worker": waive_fast_allocators,
}
ATTENTION_HOOKS: dict[str, Hook] = {
    "vllm.attention.backends.torch_sdpa": sdpa.complete_attention,
    "vllm.attention.ops.ipex_attn": sdpa.add_head_sizes,
    "vllm.attention.ops.triton_decode_attention": replacing(latent.decode_attention_fwd),
    "vllm.engine.arg_utils": sdpa.allow_windows,
    "vllm.platforms.cpu": latent.offer_backend,
    "vllm.v1.attention.backends.cpu_attn": sdpa.complete_second_engine,
    "vllm.v1.attention.backends.mla.common": latent.supply_prefill,
    "vllm.v1.worker.cpu_model_runner": sdpa.order_batches_as_on_gpu,
}
