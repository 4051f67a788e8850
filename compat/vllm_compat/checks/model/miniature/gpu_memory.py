"""How much of a real card an engine is given."""

import math
from typing import Any

from vllm_compat.core.errors import NoUsableGpu
from vllm_compat.inputs.weights import Weights
from vllm_compat.runtime import gpus
from vllm_compat.runtime.gpus import GIB, Gpu
from .folder import POSITION_KEYS, ModelFolder

OVERHEAD_BYTES = 4 * GIB
GRAPH_BYTES = 3 * GIB
MAX_SHARE = 0.98
# Without `max_num_seqs`, vLLM samples this many sequences at once as it measures its memory.
DEFAULT_SEQUENCES = 1024
# Sampling keeps about ten float32 copies of the logits.
BYTES_PER_LOGIT = 40
BLOCK_TOKENS = 16


def with_memory_share(files: ModelFolder, options: dict[str, Any], gpu: Gpu) -> dict[str, Any]:
    """Add `gpu_memory_utilization`, unless the user set it. Raises if the card cannot spare it."""
    asked = files.model.options.get("gpu_memory_utilization")
    needed = max(
        needed_bytes(files, options), asked * gpu.memory if isinstance(asked, float) else 0
    )
    if needed > (free := min(gpus.free_memory(gpu), gpu.memory * MAX_SHARE)):
        sizes = f"{needed / GIB:.1f} GiB, and the {gpu} can spare {free / GIB:.1f} GiB"
        raise NoUsableGpu(f"This cell needs {sizes}.")
    return {
        **options,
        "gpu_memory_utilization": asked or math.ceil(needed / gpu.memory * 100) / 100,
    }


def needed_bytes(files: ModelFolder, options: dict[str, Any]) -> float:
    """Return a generous estimate for the folder as it is laid out, shrunk or not."""
    config = {**files.settings, **files.config}
    config.update(files.settings.get("text_config") or {})
    config.update(files.config.get("text_config") or {})

    def size(*names: str) -> int:
        return next((config[name] for name in names if type(config.get(name)) is int), 0)

    width = 4 if options["dtype"] in ("float32", "float") else 2
    weights = files.parameters * width
    if files.model.real_weights and not weights:  # transformers could not count them.
        stored = Weights(files.model).tensors.values()
        weights = sum(tensor.tensor.size for tensor in stored) * width // 2
    tokens, sequences = options.get("max_model_len"), options.get("max_num_seqs")
    if type(tokens) is not int or tokens < 1:
        tokens = size(*POSITION_KEYS)
    hidden = size("hidden_size", "n_embd", "d_model")
    heads = size("num_attention_heads", "n_head") or 1
    kv_width = (size("num_key_value_heads") or heads) * (size("head_dim") or hidden // heads)
    cached = max(tokens, (options.get("num_gpu_blocks_override") or 0) * BLOCK_TOKENS)
    cache = cached * size("num_hidden_layers", "n_layer") * 2 * kv_width * width
    forward = tokens * (3 * (size("intermediate_size") or 4 * hidden) + 4 * hidden) * width
    logits = (sequences if type(sequences) is int else DEFAULT_SEQUENCES) * size("vocab_size")
    graphs = 0 if options.get("enforce_eager") else GRAPH_BYTES
    return float(
        1.1 * weights + cache + forward + logits * BYTES_PER_LOGIT + graphs + OVERHEAD_BYTES
    )
