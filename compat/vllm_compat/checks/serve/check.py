"""A release takes a deployment's flags, and reads its variables."""

from collections.abc import Iterator

from vllm_compat.checks.base import UNREAD_VARIABLE, Check, Code
from vllm_compat.checks.context import Context
from vllm_compat.core.results import Outcome
from vllm_compat.matrix.axes import Axes
from vllm_compat.matrix.cells import Cell, Needs
from . import defaults, findings
from .review import review


class ServeCheck(Check):
    name = "serve"
    needs = Needs.ENVIRONMENT
    codes = (
        Code("serve.flag", "the server refuses a flag or its value, or has deprecated it"),
        UNREAD_VARIABLE,
    )

    def cells(self, axes: Axes) -> Iterator[Cell]:
        if deployment := axes.deployment:
            pinned = [r for r in axes.environments if r.vllm == deployment.release]
            baseline = (pinned or axes.environments)[0]
            for request in axes.environments:
                other = baseline if baseline.vllm != request.vllm else None
                yield Cell(self.name, request, deployment=deployment, baseline=other)

    def run(self, cell: Cell, context: Context) -> Outcome:
        # First, since this thread's worker may have to go to the other release for it.
        before = defaults.of(cell.baseline, context) if cell.baseline else {}
        reviewed = review(cell, context)
        outcome = findings.outcome_of(reviewed, context.environment(cell.environment))
        defaults.compare(cell, before, reviewed, context, outcome)
        return outcome
