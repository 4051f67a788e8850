"""Complete the CPU's older attention backend, which is built on torch's own attention.

It drops soft caps, knows no sinks, rounds a window to whole blocks or forgets it, and gives every
layer the first layer's mask. The GPU's backends do none of that.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .attention import IpexPagedAttention, attend, in_layer
from .batches import spans
from .hooks import supply_module
from .views import View

IPEX = "intel_extension_for_pytorch"
SHARED = "kv_sharing_target_layer_name"


def complete_attention(module: Any) -> None:
    backend = getattr(module, "TorchSDPABackendImpl", None)
    if backend is None or backend.__module__ != module.__name__:
        return
    create, forward = backend.__init__, backend.forward
    prefill: Any = getattr(backend, "_run_sdpa_forward", None)
    creating, forwarding = inspect.signature(create), inspect.signature(forward)

    @functools.wraps(create)
    def create_with_options(self: Any, *args: Any, sinks: Any = None, **kwargs: Any) -> None:
        if unknown := kwargs.keys() - creating.parameters.keys():
            raise NotImplementedError(f"the CPU's attention has no {min(unknown)}")
        bound = creating.bind(self, *args, **kwargs)
        given = bound.arguments
        window, softcap = given.get("sliding_window"), given.get("logits_soft_cap")
        self.options = {"window": window or 0, "softcap": softcap or 0, "sinks": sinks}
        self.shares_cache = given.get(SHARED) is not None
        if self.shares_cache:
            given[SHARED] = None
        create(*bound.args, **bound.kwargs)
        if prefill:
            self.need_mask = False  # Or it refuses a prompt in chunks.

    @functools.wraps(forward)
    def forward_with_options(self: Any, *args: Any, **kwargs: Any) -> Any:
        bound = forwarding.bind(self, *args, **kwargs)
        if self.shares_cache and bound.arguments["attn_metadata"] is not None:
            bound.arguments["attn_metadata"] = only_reading(bound.arguments["attn_metadata"])
        with in_layer(self.options), _kernel_for_chunks():
            return forward(*bound.args, **bound.kwargs)

    def prefill_with_options(
        self: Any,
        out: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        batch: Any,
        attn_type: Any,
    ) -> None:
        kind = getattr(attn_type, "name", attn_type).lower()
        if kind not in ("decoder", "encoder_only"):
            prefill(self, out, query, key, value, batch, attn_type)
            return
        options = {**self.options, "causal": kind == "decoder", "alibi": self.alibi_slopes}
        if kind == "encoder_only" and self.alibi_slopes is not None:
            raise NotImplementedError("the stand-ins have no ALiBi for encoders")
        for span in spans(torch.tensor([0, *batch.seq_lens]).cumsum(0)):
            out[span] = attend(query[span], key[span], value[span], self.scale, **options)

    backend.__init__, backend.forward = create_with_options, forward_with_options
    if prefill:
        backend._run_sdpa_forward = prefill_with_options


@contextlib.contextmanager
def _kernel_for_chunks() -> Iterator[None]:
    """The first engine imports it on the spot. Elsewhere it must not find Intel's extension."""
    if IPEX in sys.modules:
        yield
        return
    supply_module(f"{IPEX}.llm.modules", PagedAttention=IpexPagedAttention)
    try:
        yield
    finally:
        for name in (IPEX, f"{IPEX}.llm", f"{IPEX}.llm.modules"):
            del sys.modules[name]


def add_head_sizes(module: Any) -> None:
    """Two more that FlashAttention has always taken."""
    paged: Any = getattr(module, "_PagedAttention", None)
    if hasattr(paged, "get_supported_head_sizes"):
        sizes = sorted({*paged.get_supported_head_sizes(), 160, 224})
        paged.get_supported_head_sizes = staticmethod(lambda: sizes)


def complete_second_engine(module: Any) -> None:
    complete_attention(module)
    take_any_order(module)
    attend_both_ways(module)


def attend_both_ways(module: Any) -> None:
    """For encoders: the CPU's backend asks the batch if it is causal, and the GPU's ask the layer."""
    backend = getattr(module, "CPUAttentionBackendImpl", None)
    if backend is None:
        return
    forward, signature = backend.forward, inspect.signature(backend.forward)

    @functools.wraps(forward)
    def by_layer(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(self, *args, **kwargs)
        metadata = call.arguments["attn_metadata"]
        if metadata is not None and self.attn_type in ("encoder", "encoder_only"):
            call.arguments["attn_metadata"] = metadata = copy.copy(metadata)
            metadata.causal = False
        return forward(*call.args, **call.kwargs)

    backend.forward = by_layer


def only_reading(metadata: Any) -> Any:
    """For a layer that attends to the cache of another."""
    metadata = copy.copy(metadata)
    metadata.slot_mapping = torch.full_like(metadata.slot_mapping, -1)
    metadata.chunked_prefill = True
    return metadata


def take_any_order(module: Any) -> None:
    """The backend wants prompts first, and recurrent layers want them last.

    Its kernel for prompts can also decode, so every request goes there, in any order.
    """
    builder = getattr(module, "TorchSDPAMetadataBuilderV1", None)
    if builder is None or "reorder_batch" not in vars(builder):
        return
    build = builder.build
    building = inspect.signature(build)
    if "fast_build" not in building.parameters:  # Its batch was then the model runner's own.
        return

    def build_as_prompts(self: Any, *args: Any, **kwargs: Any) -> Any:
        batch = building.bind(self, *args, **kwargs).arguments["common_attn_metadata"]
        self.num_prompt_req = batch.num_reqs
        # Local attention makes several requests of one.
        self.seq_start_loc_cpu = torch.zeros(batch.num_reqs + 1, dtype=torch.int32)
        self.seq_start_loc_np = self.seq_start_loc_cpu.numpy()
        metadata = build(self, *args, **kwargs)
        if sum(metadata.seq_lens) > metadata.num_prefill_tokens:
            metadata.chunked_prefill = True
        return metadata

    builder.build = build_as_prompts
    builder.reorder_batch = lambda *args: False
    builder.takes_any_order = True


def order_batches_as_on_gpu(module: Any) -> None:
    """The CPU's model runner refuses more than one kind of cache, for the sake of that order."""
    builder = getattr(module, "TorchSDPAMetadataBuilderV1", None)
    if hasattr(builder, "takes_any_order") and "_may_reorder_batch" in vars(module.CPUModelRunner):
        del module.CPUModelRunner._may_reorder_batch


def allow_windows(module: Any) -> None:
    """Where the second engine is the CPU's only one, it refuses a model with a window."""
    is_supported = getattr(module.EngineArgs, "_is_v1_supported_oracle", None)
    if is_supported and os.environ.get("VLLM_USE_V1") == "1":
        module.EngineArgs._is_v1_supported_oracle = lambda self, model_config: is_supported(
            self, View(model_config, get_sliding_window=lambda: None)
        )
