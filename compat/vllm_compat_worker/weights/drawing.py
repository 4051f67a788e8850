"""Draw a miniature's random weights, without spending seconds on a real vocabulary's rows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

LARGE = 2**24
# A buffer is not drawn again, and none of this size is random.
WORTH_SKIPPING = 2**14


def _is_large(tensor: torch.Tensor) -> bool:
    return bool(tensor.ndim == 2 and tensor.numel() > LARGE)


def draw(matrix: torch.Tensor) -> None:
    """Fill it with values that are large enough for every layer to matter."""
    deviation = matrix.shape[-1] ** -0.5
    if _is_large(matrix):
        # Each row is a window onto one sequence, so all differ and few values are drawn.
        rows, width = matrix.shape
        matrix.copy_((torch.randn(rows + width - 1) * deviation).unfold(0, width, 1))
    else:
        matrix.normal_(std=deviation)


@contextlib.contextmanager
def leaving_large_ones_blank() -> Iterator[None]:
    """torch and transformers would each initialise them, only for `draw` to overwrite them."""

    def unless_large(fill: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def maybe_fill(tensor: torch.Tensor, *arguments: Any, **keywords: Any) -> torch.Tensor:
            is_skipped = tensor.ndim > 1 and tensor.numel() >= WORTH_SKIPPING
            return tensor.zero_() if is_skipped else fill(tensor, *arguments, **keywords)

        return maybe_fill

    normal, uniform = map(unless_large, (torch.Tensor.normal_, torch.Tensor.uniform_))
    with mock.patch.multiple(torch.Tensor, normal_=normal, uniform_=uniform):
        yield
