"""Spread a few tokens over many positions, so that a short prompt tests a long one's rotations."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

ROTARY = re.compile(r"rotary|rope", re.IGNORECASE)
POSITIONS = ("positions", "position_ids")
# No prompt that is spread is longer.
MOST_TOKENS = 256


@dataclass
class Spread:
    # How often a rotary layer got its positions multiplied.
    calls: int = 0
    # The lengths of the tables of rotations that were used.
    rows: set[int] = field(default_factory=set)


@contextlib.contextmanager
def spread(model: Any, stride: int) -> Iterator[Spread]:
    """Rotate the token at position N as if it stood at N times `stride`. Nothing else moves."""
    seen, moved = Spread(), set()

    def multiply(layer: Any, given: Any, named: Any) -> Any:
        call = inspect.signature(layer.forward).bind(*given, **named)
        if (table := _table_of(layer)) is not None:
            seen.rows.add(len(table))
            return None
        names = [name for name in POSITIONS if name in call.arguments]
        if not names:
            return None
        seen.calls += 1
        call.arguments[names[0]] = call.arguments[names[0]] * stride
        return call.args, call.kwargs

    with contextlib.ExitStack() as undo:
        for layer in model.modules():
            if not ROTARY.search(type(layer).__name__):
                continue
            undo.enter_context(layer.register_forward_pre_hook(multiply, with_kwargs=True))
            # A fused kernel reads the table without calling its layer.
            if (table := _table_of(layer)) is not None and table.data_ptr() not in moved:
                moved.add(table.data_ptr())
                undo.enter_context(_with_every_nth_row(table, stride))
        yield seen


def _table_of(layer: Any) -> Any:
    return getattr(layer, "cos_sin_cache", None)


@contextlib.contextmanager
def _with_every_nth_row(table: Any, stride: int) -> Iterator[None]:
    with torch.inference_mode():
        first = table[:MOST_TOKENS].clone()
        rows = torch.arange(len(first), device=table.device) * stride
        table[: len(first)] = table[rows.clamp(max=len(table) - 1)]
    try:
        yield
    finally:
        with torch.inference_mode():
            table[: len(first)] = first
