"""Say what held, where a model's results cannot be compared."""

from collections.abc import Callable

from vllm_compat.core.errors import NoUsableGpu, Untested
from vllm_compat.core.results import COVERAGE, Outcome
from .engine.trial import MissingTensor, Trial
from .long_context.judging import judge_configuration


def or_what_held(trial: Trial, compare: Callable[[], Outcome]) -> Outcome:
    """The comparison's outcome. Without a right answer, the engine's run is all that is known."""
    try:
        return compare()
    except (MissingTensor, NoUsableGpu):
        raise
    except Untested as stop:
        outcome = Outcome.of(stop)
    judge_configuration(trial, outcome)
    outcome.covered.append("engine-run")
    return outcome


def say_what_held(outcome: Outcome) -> None:
    if outcome.status == "untested" and outcome.covered:
        held = "; ".join(COVERAGE[name] for name in outcome.covered)
        outcome.reason += f" What held: {held}."
