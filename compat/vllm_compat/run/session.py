"""Judge cells. The command line and the pytest plugin are two fronts on this."""

from __future__ import annotations

import contextlib
import functools
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm_compat.checks.context import Context
from vllm_compat.checks.registry import CHECKS, WRAPPERS
from vllm_compat.core.errors import Killed, NoUsableGpu, NoVerdict
from vllm_compat.core.results import CellResult, Outcome
from vllm_compat.core.secrets import scrub
from vllm_compat.core.settings import Settings
from vllm_compat.matrix.cells import Cell, Needs
from vllm_compat.matrix.rules import UNSUPPORTED
from vllm_compat.runtime.environments.environment import Environment
from vllm_compat.runtime.environments.storage import Progress
from vllm_compat.runtime.gpus import choose_device
from vllm_compat.runtime.index import selection
from vllm_compat.runtime.index.builds.build import is_folder
from . import scheduling
from .reuse import KeptVerdict

NOT_COMPILED = (
    "The folder was not compiled: its Python ran on the CPU, over stand-ins for its kernels."
)


@dataclass
class Judged:
    """A cell's result, with the findings, files and environment that go into the report beside it."""

    result: CellResult
    outcome: Outcome
    environment: dict[str, Any] | None

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Judged:
        return cls(
            CellResult(**data["result"]), Outcome.from_json(data["outcome"]), data["environment"]
        )


class Session:
    def __init__(self, settings: Settings, say: Progress, device: str | None = None) -> None:
        self.settings = settings
        device = device or choose_device(settings.device, settings.require_gpu)
        self.context = Context(settings, device, say)

    def close(self) -> None:
        self.context.close()

    def judge_all(self, cells: list[Cell], report: Callable[[Cell, Judged], None]) -> None:
        """Judge the cells on several threads, and call `report` as each one finishes."""

        def judge_unit(unit: list[Cell]) -> None:
            for name, check in CHECKS.items():
                if of_check := [cell for cell in unit if cell.check == name]:
                    check.prepare(of_check, self.context)
            for cell in unit:
                judged = self.judge(cell)
                if self.context.is_stopped:
                    return
                report(cell, judged)

        scheduling.run_units(cells, self.context, judge_unit)

    def judge(self, cell: Cell) -> Judged:
        """Judge one cell. Whatever goes wrong becomes its status."""
        started = time.monotonic()
        context, environment, reused = self.context.for_cell(cell), None, False
        try:
            if cell.obstacle:
                outcome = Outcome("untested", cell.obstacle)
            elif cell.reads_source or cell.server:
                outcome = self._run(cell)
            else:
                context.gpus()  # Before gigabytes are installed for nothing.
                environment = context.environment(cell.environment)
                with context.holding_gpu() as gpu:
                    outcome, reused = self._reuse_or_run(cell)
                if gpu and cell.needs is Needs.ENGINE:
                    outcome.details["gpu"] = str(gpu)
        except NoVerdict as stop:
            outcome = Outcome.of(stop)
            if isinstance(stop, NoUsableGpu) and self.settings.require_gpu:
                outcome.status = "error"
        except Exception as error:  # One cell's trouble must not cost the others their verdicts.
            cause = scrub(f"{type(error).__name__}: {error}")
            outcome = Outcome("error", f"The check could not finish: {cause}")
            outcome.details["traceback"] = scrub(traceback.format_exc())
        result = self._result(cell, outcome, environment)
        result.seconds, result.reused = round(time.monotonic() - started, 2), reused
        return Judged(result, outcome, environment.as_json() if environment else None)

    def _reuse_or_run(self, cell: Cell) -> tuple[Outcome, bool]:
        context = self.context.for_cell(cell)
        kept = KeptVerdict(cell, context)
        if not self.settings.fresh and (outcome := kept.load()):
            return outcome, True
        try:
            outcome = self._run(cell)
        except Killed as stop:
            if context.is_stopped:
                raise
            context.say(f"{cell.id}: {stop} Trying once more.")
            outcome = self._run(cell)
        if cell.needs is Needs.ENGINE and is_folder(cell.environment.vllm):
            outcome.add_gap("compiled-code", NOT_COMPILED)
        # An interrupt may have cut short the shrinking, or the search for a fix.
        if not context.is_stopped:
            kept.store(outcome)
        return outcome, False

    def _run(self, cell: Cell) -> Outcome:
        context = self.context.for_cell(cell)

        def run_check(cell: Cell) -> Outcome:
            check = CHECKS[cell.check]
            outcome = check.run(cell, context)
            if outcome.status == "fail" and not outcome.timed_out:
                for finding, fix in check.fixes(cell, outcome, context):
                    fix.attach(finding, outcome)
            return outcome

        judge: Callable[[Cell], Outcome] = run_check
        for wrapper in reversed(WRAPPERS):
            judge = functools.partial(wrapper, context, judge)
        return judge(cell)

    def _result(self, cell: Cell, outcome: Outcome, environment: Environment | None) -> CellResult:
        model, runs_engine = cell.model, cell.needs is Needs.ENGINE
        evidence = "gpu" if runs_engine and self.context.for_cell(cell).device == "cuda" else "cpu"
        subject, transformers = None, cell.environment.transformers
        if model and runs_engine:
            subject = "real" if model.real_weights else "miniature"
        if environment:
            transformers = environment.packages.get("transformers")
        codes = {finding.code for finding in outcome.findings}
        failing = {finding.code for finding in outcome.errors}
        if outcome.status == UNSUPPORTED:
            codes, failing = {*codes, UNSUPPORTED}, {UNSUPPORTED}
        return CellResult(
            id=cell.id,
            check=cell.check,
            status=outcome.status,
            reason=outcome.reason,
            vllm=cell.environment.vllm,
            evidence="source" if cell.reads_source else "server" if cell.server else evidence,
            model=model.source if model else None,
            name=model.name if model else None,
            subject=subject,
            options={**model.overrides, **model.options} if model else {},
            transformers=transformers,
            template=cell.template.source if cell.template else None,
            via=cell.via,
            client=cell.client.source if cell.client else None,
            row=cell.row,
            findings=[finding.id for finding in outcome.findings],
            expected=[{**vars(e), "found": e.code in codes} for e in cell.expected],
            as_expected=bool(failing) and failing <= {e.code for e in cell.expected},
            details=outcome.details,
            adapter=model.own_adapter.source if model and model.own_adapter else None,
            covered=outcome.covered,
            not_covered=outcome.not_covered,
            for_gpu=cell.for_gpu.source if cell.for_gpu else None,
            deployment=cell.deployment.name if cell.deployment else None,
            tool_parser=cell.tool_parser,
            reasoning_parser=cell.reasoning_parser,
            named=cell.is_named,
            untested_allowed=self.settings.allow_untested,
            follows=_release_before(cell),
        )


def _release_before(cell: Cell) -> str | None:
    """Return the release that was published before the cell's, if the index says."""
    with contextlib.suppress(NoVerdict):
        if not (cell.environment.python or cell.server):
            return selection.release_before("vllm", cell.environment.vllm)
    return None
