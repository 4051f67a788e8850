"""Take apart a batch whose sequences lie end to end."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor


def spans(starts: Tensor) -> list[slice]:
    bounds = starts.tolist()
    return list(map(slice, bounds, bounds[1:]))


def sequences(
    states: Tensor, starts: Tensor, slots: Tensor | None, has_state: Tensor | None, padding: int
) -> Iterator[tuple[slice, Tensor]]:
    """Each sequence's tokens and its slot of `states`, which is cleared for a new sequence."""
    for row, span in enumerate(spans(starts)):
        slot = row if slots is None else int(slots[row])
        if span.start < span.stop and (slots is None or slot != padding):
            yield (
                span,
                states[slot] if has_state is not None and has_state[row] else states[slot].zero_(),
            )
