"""What every engine imports as it starts, so that it is imported once, before the fork.

The list is fixed. Learning it from earlier cells would let their order reach a verdict.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import importlib.metadata
import sys
from collections.abc import Callable
from typing import Any

# A release has only some of them.
ENGINE_MODULES = (
    "vllm.entrypoints.llm",
    "vllm.entrypoints.common.cli_args",
    "vllm.model_executor.model_loader",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.models.transformers",
    "vllm.model_executor.models.transformers.causal",
    "vllm.model_executor.models.adapters",
)
# These follow the device's own.
RUNNER_MODULES = (
    "vllm.v1.worker.gpu.model_runner",
    "vllm.v1.engine.llm_engine",
    "vllm.v1.core.sched.scheduler",
    "vllm.v1.worker.gpu.model_states.default",
    "vllm.distributed.elastic_ep.elastic_execute",
    "vllm.model_inspection",
    "vllm.model_executor.layers.pooler",
    "vllm.model_executor.models.expert_substitution",
    "vllm.plugins.lora_resolvers.filesystem_resolver",
    "vllm.plugins.lora_resolvers.hf_hub_resolver",
    "vllm.triton_utils.dispatcher",
    "vllm.core.block_manager",
    "vllm.engine.output_processor.single_step",
    "vllm.executor.mp_distributed_executor",
    "vllm_compat_worker.probes.long_context",
    "vllm_compat_worker.probes.engine",
    "vllm_compat_worker.probes.full_size",
)
# Importing those of the CPU changes `torch.cuda`, so each device has only its own.
DEVICE_MODULES = {
    "cpu": (
        "vllm.worker.cpu_worker",
        "vllm.attention.backends.torch_sdpa",
        "vllm.v1.worker.cpu_worker",
        "vllm.v1.worker.cpu.model_runner",
        "vllm.v1.attention.backends.cpu_attn",
        "vllm.entrypoints.openai.chat_completion.serving",
        "vllm.entrypoints.openai.completion.serving",
        "vllm.entrypoints.openai.serving_chat",
        "vllm.entrypoints.openai.serving_completion",
    ),
    "rehearsal": (
        "vllm.worker.worker",
        "vllm.v1.worker.gpu_worker",
        "vllm.v1.attention.backends.flash_attn",
        "vllm_compat_worker.probes.rehearsal",
    ),
}
REFERENCE_MODULES = (
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
    "transformers.tokenization_mistral_common",
    "vllm_compat_worker.probes.reference",
    "vllm_compat_worker.probes.miniature",
    "vllm_compat_worker.probes.tokenizer",
)
# Work that is the same for every model, and that each library remembers having done.
FIRST_CALLS: dict[str, Callable[[Any], object]] = {
    "vllm.model_executor.layers.quantization": lambda m: m.get_quantization_config("fp8"),
    "vllm.config": lambda m: sys.modules["vllm.logger"].configure_logging_if_needed(
        m.LoggingConfig()
    ),
    "transformers.conversion_mapping": lambda m: m.get_checkpoint_conversion_mapping("llama"),
    "importlib.metadata": lambda m: m.entry_points(group="vllm.general_plugins"),
}


@functools.cache
def preload(device: str) -> None:
    with_vllm = device in DEVICE_MODULES
    _list_plugins_once()
    first = (*ENGINE_MODULES, *DEVICE_MODULES[device], *RUNNER_MODULES) if with_vllm else ["peft"]
    for name in (*first, *REFERENCE_MODULES):
        # A failed import fails again in the child, which reports it.
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    for name, call in FIRST_CALLS.items():
        if with_vllm or not name.startswith("vllm"):
            with contextlib.suppress(Exception):
                call(importlib.import_module(name))
    gc.freeze()


def _list_plugins_once() -> None:
    """An engine asks for five groups of them, and each time every package's metadata is read."""
    read: Any = importlib.metadata.entry_points
    # Some imports add to the path, and so to the packages.
    listed = functools.cache(lambda path: read())

    def entry_points(**selection: str) -> Any:
        every = listed(tuple(sys.path))
        is_known = selection and hasattr(every, "select")
        return every.select(**selection) if is_known else read(**selection)

    vars(importlib.metadata)["entry_points"] = entry_points
