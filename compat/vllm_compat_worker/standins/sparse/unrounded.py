"""Keep exact keys in caches that vLLM sizes for FP8.

Rounding changes which tokens an indexer picks, and transformers does not round. An exact key does
not fit into a row of such a cache, so the row holds the key's number in a list. The number is
copied, overwritten and lost just as the key would be.
"""

from __future__ import annotations

import torch
from torch import Tensor

NUMBER_BYTES = 8
# Memory that was never written holds the number 0.
KEYS: list[Tensor] = [torch.zeros(())]


def write(cache: Tensor, keys: Tensor, slots: Tensor) -> None:
    """Write to a cache of [blocks, block size, bytes]. A negative slot is padding."""
    used = (slots[: len(keys)] >= 0).nonzero().flatten()
    slots, first = slots[used].long(), len(KEYS)
    KEYS.extend(keys[used].float())
    numbers = torch.arange(first, len(KEYS)).view(torch.uint8).view(-1, NUMBER_BYTES)
    cache[slots // cache.shape[1], slots % cache.shape[1], :NUMBER_BYTES] = numbers


def rows_at(cache: Tensor, slots: Tensor) -> Tensor:
    slots = slots.long()
    return cache[slots // cache.shape[1], slots % cache.shape[1]]


def read(rows: Tensor, size: int) -> Tensor:
    """The keys in rows of [count, bytes]. A row that holds something else gives zeros."""
    numbers = rows.view(torch.uint8)[:, :NUMBER_BYTES].flatten().clone().view(torch.int64)
    keys = torch.zeros(len(rows), size)
    for row, number in enumerate(numbers.tolist()):
        if 0 < number < len(KEYS) and len(KEYS[number]) == size:
            keys[row] = KEYS[number]
    return keys


def in_blocks(cache: Tensor, block_size: int) -> Tensor:
    """View a cache of [blocks, bytes] by rows."""
    return cache.view(len(cache), block_size, -1)
