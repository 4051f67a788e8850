"""What transformers computes for tokens that are spread over many positions."""

from __future__ import annotations

from typing import Any

from .. import protocol
from ..positions import spread
from ..protocol import Generation, Reference, Tokens, implements
from .reference import load_reference, log_probabilities


@implements(protocol.long_log_probabilities)
def long_log_probabilities(
    reference: Reference, prompts: list[Tokens], answers: list[Generation], stride: int
) -> list[Any]:
    with spread(load_reference(**reference)[0], stride) as seen:
        expected = log_probabilities(reference, prompts, answers)
    if stride > 1 and not seen.calls:
        raise NotImplementedError("it has no rotary layer that takes positions")
    return expected
