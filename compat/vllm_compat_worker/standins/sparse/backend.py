"""The attention backend that the CPU platform lacks: vLLM's most portable, with our kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.mla.sparse_utils import flat_kv_row_view
from vllm.v1.attention.backends.mla.xpu_mla_sparse import XPUMLASparseBackend, XPUMLASparseImpl

from . import latent


class SparseLatentImpl(XPUMLASparseImpl):  # type: ignore[misc]
    def __init__(self, *args: Any, sinks: Tensor | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sinks = sinks

    def _forward_mqa_kernel(
        self, query: Any, cache: Tensor, picked: Tensor, counts: Tensor, **batch: Any
    ) -> tuple[Tensor, None]:
        query = torch.cat(query, -1) if isinstance(query, tuple) else query
        rows, _ = flat_kv_row_view(cache, batch["block_size"])
        sizes = self.kv_lora_rank, self.scale
        return latent.sparse_latent_attention(query, rows, picked, *sizes, self.sinks), None


class SparseLatentBackend(XPUMLASparseBackend):  # type: ignore[misc]
    @staticmethod
    def get_impl_cls() -> type[SparseLatentImpl]:
        return SparseLatentImpl

    @classmethod
    def supports_sink(cls) -> bool:
        return True
