"""See to it that no stand-in drops an argument that could change its result."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

Kernel = Callable[..., Any]
# In place of a neutral value: the argument only tunes the kernel, or repeats another.
ANY = object()


def stand_in(**neutral: Any) -> Callable[[Kernel], Kernel]:
    """Let a function take further arguments, after its own, each only at its neutral value."""

    def decorate(function: Kernel) -> Kernel:
        declared = inspect.signature(function)
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        more = [inspect.Parameter(name, kind, default=value) for name, value in neutral.items()]
        signature = declared.replace(parameters=[*declared.parameters.values(), *more])

        # An unknown argument fails in this frame, so it is not taken for vLLM's fault.
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            for name, wanted in neutral.items():
                value = given.pop(name, wanted)
                if wanted is not ANY and not (value is None if wanted is None else value == wanted):
                    raise NotImplementedError(f"the stand-in for {function.__name__} has no {name}")
            return function(**given)

        call.accepted = set(signature.parameters)  # type: ignore[attr-defined]
        return call

    return decorate
