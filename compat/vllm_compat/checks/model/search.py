"""Search for the fewest changes after which every stage of the pipeline passes."""

import collections
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from vllm_compat.checks.change import Change
from vllm_compat.checks.fault import Fault
from vllm_compat.matrix.cells import Cell
from .answers import Answers, Gap, deciding_gaps_in, errors_in, is_clear
from .verdict import verdict

# One fault often hides the next.
MAX_CHANGES = 4
MAX_TRIES = 24


@dataclass(frozen=True)
class Step:
    """A change, and the stage whose fault it was made for."""

    stage: str
    change: Change


@dataclass(frozen=True)
class Run:
    """The pipeline's answers for a cell, and the changes that led to that cell from the user's."""

    cell: Cell
    answers: Answers
    steps: tuple[Step, ...] = ()
    # The stage whose warnings are to be mended, in a cell that passes.
    aim: str | None = None

    @functools.cached_property
    def status(self) -> str:
        """Kept, since making a verdict also writes the script of every finding."""
        return verdict(self.answers).status

    @property
    def obstacle(self) -> tuple[str, Fault[Any] | None] | None:
        """The first stage that stands in the way, and its fault. A refusal has no fault.

        In a stage that is being mended, a warning that offers changes counts too: a model that
        barely fits its card has not been given room.
        """
        mended = [self.aim, *(step.stage for step in self.steps)]
        for stage, answers in self.answers.items():
            for answer in answers:
                if isinstance(answer, Fault):
                    if answer.is_error or (answer.changes and stage in mended):
                        return stage, answer
            if any(gap.status == "unsupported" for gap in deciding_gaps_in(answers)):
                return stage, None
        return None

    def mends(self, start: "Run") -> bool:
        """Return whether nothing stands in the way, and no fault has merely turned into a gap."""
        stages = [stage for stage, answers in start.answers.items() if errors_in(answers)]
        stages += [step.stage for step in self.steps]
        return not self.obstacle and all(is_clear(self.answers[stage]) for stage in stages)

    @property
    def errors(self) -> list[Fault[Any]]:
        return [fault for answers in self.answers.values() for fault in errors_in(answers)]

    def is_further_than(self, earlier: "Run") -> bool:
        """Return whether this run stops at another fault than `earlier`, and one that it did not cause.

        That is a fault of no earlier stage, or of one that could not be run in full before.
        """
        if not (self.obstacle and earlier.obstacle) or self.obstacle == earlier.obstacle:
            return False
        order, stage = list(self.answers), self.obstacle[0]
        had_gap = any(isinstance(answer, Gap) for answer in earlier.answers.get(stage, []))
        return had_gap or order.index(stage) >= order.index(earlier.obstacle[0])


# Applies a step to a run's cell and runs the pipeline. None if that cannot be done, or has been.
Rerun = Callable[[Run, Step], Run | None]


def search(
    start: Run, changes: Iterable[Change], rerun: Rerun, max_changes: int = MAX_CHANGES
) -> Run | None:
    """Try each of `changes`, and follow those that get further with the changes for their faults.

    Return the first run that passes. Failing that, return the first in which every fault is mended
    and something else leaves the cell without a verdict. Shorter chains of changes come first.
    """
    waiting, tries, unproven = collections.deque([(start, changes)]), 0, None
    while waiting:
        run, changes = waiting.popleft()
        for change in changes if run.obstacle else ():
            if tries == MAX_TRIES:
                return unproven
            assert run.obstacle is not None
            if (after := rerun(run, Step(run.obstacle[0], change))) is None:
                continue
            tries += 1
            if after.mends(start) and after.status == "pass":
                return after
            if after.mends(start) and after.status == "untested":
                unproven = unproven or after
            # Another cell has other stages, so how far it gets says nothing.
            elif (change.cell or after.is_further_than(run)) and len(after.steps) < max_changes:
                waiting.append((after, changes_for(after)))
    return unproven


def changes_for(run: Run) -> list[Change]:
    """Return what may remove the run's first obstacle. A refusal may be that of one option."""
    if run.obstacle is None or run.cell.model is None:
        return []
    if fault := run.obstacle[1]:
        return list(fault.changes)
    return [Change(options={name: None}) for name in run.cell.model.dispensable_options]
