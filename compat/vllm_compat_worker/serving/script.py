"""What stands in a model's place, in either engine: given tokens, and made-up numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ..protocol import Tokens


class ModelScript:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.engine: Any = None
        # Given the engine's request, it returns the tokens to write.
        self.write: Callable[[Any], Tokens] = lambda request: []
        self.received: list[Any] = []
        self.scores = 0  # How many a classifier gives. An embedder has none.
        # The route would turn our own error into a reply, and the release would get the blame.
        self.failure: Exception | None = None

    @contextlib.contextmanager
    def keeping_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = error
            raise

    def likeliest(self, token: int, count: int) -> Tokens:
        """Return the chosen token, and then as many as were asked for, led by that same one."""
        return [token, token, *(other for other in range(1, count + 1) if other != token)][
            : count + 1
        ]

    def pooled(self, params: Any, length: int) -> list[Any]:
        values = [0.5] * (self.scores or getattr(params, "dimensions", None) or 4)
        return [values] * length if "token" in (getattr(params, "task", None) or "") else values
