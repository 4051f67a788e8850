"""The GPU's kernels for latent attention, and its Triton backend where the CPU has none."""

from __future__ import annotations

import functools
import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .arguments import ANY, stand_in
from .attention import attend, attend_paged, concat_and_cache_mla
from .batches import spans

BACKEND = "vllm.v1.attention.backends.mla.triton_mla.TritonMLABackend"


@stand_in(max_seqlen_q=ANY, max_seqlen_k=ANY, return_softmax_lse=False)
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    softmax_scale: float,
    causal: bool,
) -> Tensor:
    pairs = zip(spans(cu_seqlens_q), spans(cu_seqlens_k))
    return torch.cat([attend(q[i], k[j], v[j], softmax_scale, causal=causal) for i, j in pairs])


@stand_in(**dict.fromkeys(("lse", "attn_logits", "num_kv_splits", "page_size"), ANY), logit_cap=0)
def decode_attention_fwd(
    q: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    o: Tensor,
    req_to_token: Tensor,
    b_seq_len: Tensor,
    sm_scale: float,
) -> None:
    """The caches are [blocks, block size, heads, size]."""
    caches, starts = (k_buffer.transpose(1, 2), v_buffer.transpose(1, 2)), list(range(len(q) + 1))
    attend_paged(o, q, caches, req_to_token, starts, b_seq_len.tolist(), sm_scale)


@stand_in(block_size=ANY, positions=None, cos_sin_cache=None)
def fused_kimi_k3_mla_key_concat_kv_cache_insert(
    q: Tensor,
    keys: Tensor,
    shared: Tensor,
    latent: Tensor,
    out: Tensor,
    cache: Tensor,
    slots: Tensor,
) -> None:
    """Each head's key ends in the part that all of them share."""
    out.copy_(torch.cat([keys, shared[:, None].expand(-1, keys.shape[1], -1)], -1))
    concat_and_cache_mla(latent, shared, cache, slots)


@stand_in(block_size=ANY, positions=None, cos_sin_cache=None)
def fused_kimi_k3_mla_decode_q_concat_kv_cache_insert(
    q: Tensor,
    rest: Tensor,
    latent: Tensor,
    shared: Tensor,
    out: Tensor,
    cache: Tensor,
    slots: Tensor,
) -> None:
    out.copy_(torch.cat([q, rest], -1))
    concat_and_cache_mla(latent, shared, cache, slots)


def lacks_latent_attention(package: Path) -> bool:
    """Whether the CPU has the second engine's older backend, beside which it has no latent one."""
    backends = package / "v1/attention/backends"
    files = backends / "cpu_attn.py", backends / "mla/triton_mla.py"
    return all(map(Path.exists, files)) and "TorchSDPAMetadataBuilderV1" in files[0].read_text()


def offer_backend(module: Any) -> None:
    platform = module.CpuPlatform
    if not lacks_latent_attention(Path(module.__file__).parents[1]):
        return
    choose = platform.get_attn_backend_cls

    @functools.wraps(choose.__func__)
    def choose_with_latent(cls: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(choose).bind(*args, **kwargs).arguments
        if given.get("use_mla") and given.get("use_v1", True) and not given.get("use_sparse"):
            return BACKEND
        return choose(*args, **kwargs)

    platform.get_attn_backend_cls = classmethod(choose_with_latent)


def supply_prefill(module: Any) -> None:
    if lacks_latent_attention(Path(module.__file__).parents[4]):
        module.flash_attn_varlen_func, module.is_vllm_fa = flash_attn_varlen_func, True
        module.get_flash_attn_version = lambda *args, **kwargs: None
