"""Ask the release's own code how much KV cache a model needs, and what fits a given room."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..releases import engine_api

MOST_BYTES = 2**44
# The searches stop within this share of their answer.
PRECISION = 1 / 1000


class Accepted(BaseException):
    """The release is content with the memory, and would now allocate it."""


class Sizing:
    """`size` is the engine's step that plans the cache. Its workers must answer with `room`."""

    def __init__(self, size: Callable[[], Any], config: Any) -> None:
        self._size, self._config = size, config
        self._length: int = config.model_config.max_model_len
        self._cache_settings = dict(vars(config.cache_config))
        self.room = 0

    def refusal(self, room: int, length: int | None = None) -> ValueError | None:
        """Return what the release says against that many bytes, for a context of that length."""
        self.room, self._config.model_config.max_model_len = room, length or self._length
        vars(self._config.cache_config).update(self._cache_settings)  # Each plan changes some.
        try:
            self._size()
        except Accepted:
            return None
        except ValueError as error:
            return error
        raise NotImplementedError("the engine allocated its cache unseen")

    def least_room(self) -> int:
        return _border(MOST_BYTES, 0, lambda room: not self.refusal(room))

    def longest_context(self, room: int) -> int:
        """Return the longest that fits, up to the model's own limit. 0 if none does."""
        model, scheduler = self._config.model_config, self._config.scheduler_config
        limit = self._length
        # Otherwise a longer context makes a larger batch, and so less room.
        if engine_api.chunks_prompts(scheduler):
            limit = max(limit, getattr(model.hf_text_config, "max_position_embeddings", 0) or 0)
        if not self.refusal(room, limit):
            return limit
        return _border(0, limit, lambda length: not self.refusal(room, length))


def _border(good: int, bad: int, is_good: Callable[[int], bool]) -> int:
    """Return the good value that is nearest to the bad one, by bisection."""
    while abs(good - bad) > max(1, good * PRECISION):
        middle = (good + bad) // 2
        good, bad = (middle, bad) if is_good(middle) else (good, middle)
    return good
