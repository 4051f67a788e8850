"""Count what a rank would hold on its card."""

from __future__ import annotations

from typing import Any

GIB = 2**30
# CUDA's context and its libraries' workspaces, and as much again for talking to other cards.
CONTEXT_BYTES = GIB
# Sampling keeps about this many float32 copies of a batch's logits.
LOGIT_COPIES = 10
# A layer's live values for one token, as multiples of its widest projection and of the model's width.
PROJECTION_COPIES, STATE_COPIES = 1.5, 4


def weight_bytes(model: Any) -> int:
    """Tensors that share their storage, as tied embeddings do, count once."""
    storages = [t.untyped_storage() for t in (*model.parameters(), *model.buffers())]
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def activation_bytes(model: Any, config: Any) -> int:
    """An estimate of what vLLM would measure by running its largest batch."""
    scheduler, settings = config.scheduler_config, config.model_config
    widest = max(
        (
            getattr(layer, "output_size_per_partition", 0)
            for layer in model.modules()
            if hasattr(layer, "gather_output")
        ),
        default=0,
    )
    values = PROJECTION_COPIES * widest + STATE_COPIES * settings.get_hidden_size()
    forward = scheduler.max_num_batched_tokens * values * settings.dtype.itemsize
    sampling = 0
    if hasattr(model, "compute_logits") and getattr(settings, "runner_type", "") != "pooling":
        sampling = scheduler.max_num_seqs * settings.get_vocab_size() * 4 * LOGIT_COPIES
    contexts = 1 if config.parallel_config.world_size == 1 else 2
    return int(max(forward, sampling)) + contexts * CONTEXT_BYTES
