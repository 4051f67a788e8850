"""Say what held, where a model's results cannot be compared."""

from collections.abc import Callable

from vllm_compat.core.results import Outcome
from .engine.trial import Trial


def or_what_held(trial: Trial, compare: Callable[[], Outcome]) -> Outcome:
    return compare()
