"""Hold an attempt's answers against transformers'."""

from dataclasses import dataclass
from typing import Any

from vllm_compat_worker.protocol import MediaAnswer, MediaExpectation
from ..engine.tolerances import tolerance
from .attempt import Attempt

NAMES = {"image": "images", "audio": "audio"}


@dataclass
class Comparison:
    answers: list[MediaAnswer]
    expected: list[MediaExpectation]
    allowed: float
    # Whether transformers had to read each image in one direction, as vLLM did.
    is_causal: bool = False

    @property
    def gap(self) -> float:
        return max(one["gap"] for one in self.expected)

    @property
    def agrees(self) -> bool:
        return self.gap <= self.allowed

    @property
    def worst(self) -> int:
        """The first request that is answered wrongly."""
        return next(n for n, one in enumerate(self.expected) if one["gap"] > self.allowed)

    @property
    def difference(self) -> str:
        if counts := miscounted(self.expected):
            return f"vLLM's prompt has {counts[1]} placeholders where transformers' has {counts[0]}"
        return (
            f"vLLM's log-probabilities differ from transformers' by up to {self.gap:.2g}, "
            f"where {self.allowed:.2g} is allowed"
        )


def miscounted(expected: list[MediaExpectation]) -> list[int] | None:
    """The first counts of placeholders that differ: transformers', and then vLLM's."""
    return next((e["placeholders"] for e in expected if len({*e["placeholders"]}) > 1), None)


def compare(attempt: Attempt, answers: list[MediaAnswer]) -> Comparison:
    """Raises `Crash` if transformers gives no answer."""
    with attempt.trial.reference_job() as job:

        def measure(is_causal: bool) -> Comparison:
            def values(dtype: str) -> list[Any]:
                rounded = job.call(attempt.reference_call(answers, dtype, is_causal))
                return [one["values"][:1] for one in rounded]

            expected = job.call(attempt.reference_call(answers, is_causal=is_causal))
            if miscounted(expected):
                return Comparison(answers, expected, 0)
            first = [one["values"][:1] for one in expected]
            allowed = tolerance(attempt.trial.options["dtype"], first, values)
            return Comparison(answers, expected, allowed, is_causal)

        result = measure(is_causal=False)
        if result.agrees or not any(one["sees_ahead"] for one in result.expected):
            return result
        causal = measure(is_causal=True)
        return causal if causal.agrees else result
