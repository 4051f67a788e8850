"""Judge cells. The command line and the pytest plugin are two fronts on this."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import cache, exports, scheduling
from .bench import Bench
from .checks import adapter, checkpoint, client, load, pooling, signature, template
from .confirm import confirm_errors
from .devices import choose_device
from .environments.environment import Environment
from .environments.shelf import Say
from .errors import HarnessError, NoUsableGpu, NoVerdict, Untested
from .files import digest
from .fixes.search import HINDERED, Fixer
from .lab import KNOWN_GOOD, Lab
from .matrix.cells import Cell
from .results import CellResult, Outcome
from .secrets import scrub
from .settings import Settings

ENGINE_CHECKS: dict[str, Callable[[Cell, Bench], Outcome]] = {
    "load": load.run,
    "pooling": pooling.run,
}
# A time limit is evidence of a hang only if a known-good model finishes well inside it.
HANG_MARGIN = 2


@dataclass
class Judged:
    result: CellResult
    outcome: Outcome
    environment: dict[str, Any] | None

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Judged:
        return cls(
            CellResult(**data["result"]), Outcome.from_json(data["outcome"]), data["environment"]
        )


class Session:
    def __init__(self, settings: Settings, say: Say, device: str | None = None) -> None:
        self.settings = settings
        self.lab = Lab(
            settings, device or choose_device(settings.device, settings.require_gpu), say
        )
        self.signatures = signature.Checker(settings)
        self._fixer = Fixer(self.lab)
        self._confirmed: set[str] = set()

    def close(self) -> None:
        self.lab.close()

    def judge_all(self, cells: list[Cell], report: Callable[[Cell, Judged], None]) -> None:
        def judge_unit(unit: list[Cell]) -> None:
            self.signatures.prepare([cell for cell in unit if cell.reads_source])
            for cell in unit:
                judged = self.judge(cell)
                if self.lab.is_stopped:
                    return
                report(cell, judged)

        scheduling.run_units(cells, self.lab, judge_unit)

    def judge(self, cell: Cell) -> Judged:
        started = time.monotonic()
        environment, reused = None, False
        try:
            if cell.reads_source:
                outcome = self._read(cell)
            else:
                self.lab.gpus()  # Before gigabytes are installed for nothing.
                environment = self.lab.environment(cell.environment)
                with self.lab.holding_gpu() as gpu:
                    outcome, reused = self._reuse_or_run(cell, environment)
                if gpu and cell.check in ENGINE_CHECKS:
                    outcome.details["gpu"] = str(gpu)
        except NoUsableGpu as stop:
            outcome = Outcome("error" if self.settings.require_gpu else stop.status, str(stop))
        except NoVerdict as stop:
            outcome = Outcome(stop.status, str(stop))
        except Exception as error:  # One cell's trouble must not cost the others their verdicts.
            cause = scrub(f"{type(error).__name__}: {error}")
            outcome = Outcome("error", f"The check could not finish: {cause}")
            outcome.details["traceback"] = scrub(traceback.format_exc())
        result = self._result(cell, outcome, environment)
        result.seconds, result.reused = round(time.monotonic() - started, 2), reused
        return Judged(result, outcome, environment.as_json() if environment else None)

    def _read(self, cell: Cell) -> Outcome:
        outcome = self.signatures.run(cell)
        if cell.client and cell.client.folder:
            outcome.details["root"] = os.path.relpath(cell.client.folder)
        if not self.settings.confirm or outcome.status != "fail":
            return outcome
        environment = functools.partial(self.lab.environment, cell.environment)
        return confirm_errors(outcome, environment, self.settings.timeout, self._confirmed)

    def _reuse_or_run(self, cell: Cell, environment: Environment) -> tuple[Outcome, bool]:
        # The user's own interpreter may hold an edited vLLM under an unchanged version.
        # And a script may import other files of theirs.
        if cell.environment.python or (cell.live and cell.live.driver is None):
            return self._run(cell), False
        given = self.settings
        settings = given.trust_remote_code, given.timeout, given.try_releases, repr(self.lab.gpu())
        key = digest(cell.fingerprint, environment, settings, cache.harness_digest())
        if not self.settings.fresh and (kept := cache.load("verdicts", key)):
            return Outcome.from_json(kept), True
        outcome = self._run(cell)
        # An interrupt may have cut short the shrinking, or the search for a fix.
        is_final = not (_timed_out(outcome) or self.lab.is_stopped or HINDERED in outcome.details)
        if is_final and (outcome.status in ("pass", "fail") or cell.check not in ENGINE_CHECKS):
            cache.store("verdicts", key, dataclasses.asdict(outcome))
        return outcome, False

    def _run(self, cell: Cell) -> Outcome:
        request = cell.environment
        cell = exports.carry_out(cell, self.lab)
        if cell.check not in ENGINE_CHECKS:
            return self._run_template(cell)
        bench = self.lab.engine_bench(request)
        if cell.model and cell.model.is_bare_adapter:
            outcome = adapter.run(cell.model, bench)
        else:
            outcome = checkpoint.run(cell, bench, lambda: self._run_engine(cell, bench))
        seconds = self.lab.proof(self.lab.engine_request(request)).seconds
        if _timed_out(outcome) and self.settings.timeout < seconds * HANG_MARGIN:
            raise HarnessError(
                f"--timeout is too short: a known-good model takes {seconds:.0f} s here."
            )
        if outcome.status == "fail" and not _timed_out(outcome):
            self._fixer.offer(cell, outcome)
        return outcome

    def _run_engine(self, cell: Cell, bench: Bench) -> Outcome:
        if cell.live:
            return client.attempt(cell, bench, self.lab.environment(cell.environment))[0]
        return ENGINE_CHECKS[cell.check](cell, bench)

    def _run_template(self, cell: Cell) -> Outcome:
        """What the user's pins break for every model is not the template's fault."""
        request = cell.environment
        try:
            outcome = template.run(cell, self.lab.bench(request))
            if request.is_stock or outcome.status != "fail":
                return outcome
            broken = self.lab.proof(request).broken
            if not (broken and any(f.error == broken.findings[0].error for f in outcome.findings)):
                return outcome
        except (HarnessError, Untested):
            if request.is_stock or not (broken := self.lab.proof(request).broken):
                raise
        outcome = copy.deepcopy(broken)
        self._fixer.offer(Cell("load", request, KNOWN_GOOD), outcome)
        return outcome

    def _result(self, cell: Cell, outcome: Outcome, environment: Environment | None) -> CellResult:
        model, runs_engine = cell.model, cell.check in ENGINE_CHECKS
        evidence = "gpu" if runs_engine and self.lab.device == "cuda" else "cpu"
        codes = {finding.code for finding in outcome.findings}
        failing = {finding.code for finding in outcome.findings if finding.severity == "error"}
        return CellResult(
            id=cell.id,
            check=cell.check,
            status=outcome.status,
            reason=outcome.reason,
            vllm=cell.environment.vllm,
            evidence="source" if cell.reads_source else evidence,
            model=model.source if model else None,
            name=model.name if model else None,
            subject=("real" if model.real_weights else "miniature")
            if model and runs_engine
            else None,
            options={**model.overrides, **model.options} if model else {},
            transformers=environment.packages.get("transformers")
            if environment
            else cell.environment.transformers,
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
        )


def _timed_out(outcome: Outcome) -> bool:
    return any((finding.error or "").startswith("TimeoutError") for finding in outcome.findings)
