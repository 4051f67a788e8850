"""The sampler's kernels. Interpreted, they walk the vocabulary a thousand tokens at a time."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch import Tensor

from .hooks import Hook

# What a greedy choice does not depend on. Any other argument that is set goes to the real kernel.
NO_MATTER = {"seed", "pos", "apply_temperature", "is_drafting", "use_fp64"}
RANKS_ARGUMENTS = ["output_ptr", "logits_ptr", "logits_stride", "token_ids_ptr", "vocab_size"]


def choose_greedily(module: Any) -> None:
    sample: Any = getattr(module, "gumbel_sample", None)
    if sample is None:
        return
    signature = inspect.signature(sample)

    @functools.wraps(sample)
    def gumbel_sample(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        logits, rows, heat = (
            given.pop(name, None) for name in ("logits", "expanded_idx_mapping", "temperature")
        )
        is_plain = all(value is None for name, value in given.items() if name not in NO_MATTER)
        if is_plain and rows is not None and heat is not None and not heat[rows.long()].any():
            return logits.argmax(-1)
        return sample(*args, **kwargs)

    module.gumbel_sample = gumbel_sample


def compute_token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, token_ids.long())


class Ranks:
    """Launched as a Triton kernel is: `kernel[grid](...)`."""

    def __getitem__(self, grid: Any) -> Any:
        return self.count

    @staticmethod
    def count(ranks: Tensor, logits: Tensor, _: int, tokens: Tensor, size: int, **__: int) -> None:
        chosen = logits.gather(-1, tokens.long().view(-1, 1))
        ranks.copy_((logits[:, :size] >= chosen).sum(-1))


def score_at_once(module: Any) -> None:
    """Only kernels that still take the arguments that we know are replaced."""
    original = getattr(module, "compute_token_logprobs", None)
    if original and list(inspect.signature(original).parameters) == ["logits", "token_ids"]:
        module.compute_token_logprobs = compute_token_logprobs
    names = getattr(getattr(module, "_ranks_kernel", None), "arg_names", None)
    if names == [*RANKS_ARGUMENTS, "BLOCK_SIZE"]:
        module._ranks_kernel = Ranks()


HOOKS: dict[str, Hook] = {
    "vllm.v1.worker.gpu.sample.gumbel": choose_greedily,
    "vllm.v1.worker.gpu.sample.logprob": score_at_once,
}
