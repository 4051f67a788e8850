"""Fit sparse attention to a smaller model, and to short prompts."""

from __future__ import annotations

from ..machine import card_here
from .keys import HEADS, WIDTH, Config, first_size, sizes_of

# Fewer than most prompts have, so that the choice matters.
PICKED_TOKENS = 8
PICKED_GROUPS = 4
# A token scores zero if no head likes it, and then it ties with others. This makes that rare.
INDEX_HEADS = 32
MAX_RANK = 128


def fit(full: Config, small: Config) -> Config:
    if not sizes_of(full, ("index_topk",)) or sizes_of(full, ("index_kpool",)):
        return {}
    is_narrow = first_size(small, WIDTH) < first_size(full, WIDTH)
    # A GPU's kernels take few sizes, and score in FP8, which changes a close choice.
    return {**(_narrower(full) if is_narrow else {}), **({} if card_here() else _choosier(full))}


def _choosier(config: Config) -> Config:
    is_compressed = config.keys() & {"compress_rates", "compress_ratios"}
    limit = PICKED_GROUPS if is_compressed else PICKED_TOKENS
    return {
        "index_topk": min(config["index_topk"], limit),
        **dict.fromkeys(sizes_of(config, ("index_n_heads",)), INDEX_HEADS),
    }


def _narrower(config: Config) -> Config:
    ranks = sizes_of(config, ("q_lora_rank", "o_lora_rank"))
    changes = {key: min(rank, MAX_RANK) for key, rank in ranks.items()}
    if first_size(config, ("o_groups",)) > 1:  # The output is projected by groups of heads.
        changes.update(dict.fromkeys(sizes_of(config, HEADS), 4), o_groups=2)
    return changes
