"""Give recurrent layers on the first engine what only its GPU model runner provides."""

from __future__ import annotations

import copy
import functools
import inspect
from typing import Any

import torch


def pass_inner_state(module: Any) -> None:
    _add_requests(module.CPUModelRunner)
    _keep_cpu_backend(module)


def pass_inner_state_for_pooling(module: Any) -> None:
    _add_requests(module.CPUPoolingModelRunner)


def _add_requests(runner: Any) -> None:
    prepare = runner.prepare_model_input

    @functools.wraps(prepare)
    def prepare_with_requests(self: Any, groups: list[Any], *args: Any, **kwargs: Any) -> Any:
        if not getattr(self.model_config, "has_inner_state", False):
            return prepare(self, groups, *args, **kwargs)
        given = inspect.signature(prepare).bind(self, groups, *args, **kwargs).arguments
        if self.model_config.is_attention_free:
            groups = [_with_one_block(group) for group in groups]
        inputs = prepare(self, groups, *args, **kwargs)
        lengths, seen = torch.tensor([0, *inputs.query_lens]), torch.tensor(inputs.seq_lens)
        inputs.attn_metadata.query_start_loc = lengths.cumsum(0)
        inputs.attn_metadata.context_lens_tensor = seen - lengths[1:]
        if not hasattr(self, "requests"):
            self.model.register_forward_pre_hook(
                lambda model, args, kwargs: (args, {**kwargs, **self.requests}), with_kwargs=True
            )
        self.requests = {
            "request_ids_to_seq_ids": {group.request_id: list(group.seq_data) for group in groups},
            "finished_requests_ids": given.get("finished_requests_ids") or [],
        }
        return inputs

    runner.prepare_model_input = prepare_with_requests


def _with_one_block(group: Any) -> Any:
    """A model without attention gets no blocks, and the runner looks them up all the same."""
    group = copy.copy(group)
    group.block_tables = {number: [0] * data.get_len() for number, data in group.seq_data.items()}
    return group


def _keep_cpu_backend(module: Any) -> None:
    """The backend for models without attention builds its batches only for the GPU's runner."""
    choose = module.get_attn_backend

    def get_attn_backend(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(choose).bind(*args, **kwargs)
        if bound.arguments.get("is_attention_free"):
            bound.arguments["is_attention_free"] = False
        return choose(*bound.args, **bound.kwargs)

    module.get_attn_backend = get_attn_backend


def allow_empty_cache(module: Any) -> None:
    """The worker divides its memory by the size of a block, which may be nothing."""
    worker = module.CPUWorker
    if hasattr(worker, "get_cache_block_size_bytes") and hasattr(module, "get_attn_backend"):
        size_of_block = worker.get_cache_block_size_bytes
        worker.get_cache_block_size_bytes = lambda self: size_of_block(self) or 2**10
        _keep_cpu_backend(module)


def accept_cpu_metadata(module: Any) -> None:
    """Mamba-2 looks for earlier states only in the metadata of the GPU's backends."""
    if hasattr(module, "get_platform_metadata_classes"):
        module.get_platform_metadata_classes = lambda: (object,)
    elif hasattr(module, "PlaceholderAttentionMetadata"):
        module.PlaceholderAttentionMetadata = object
