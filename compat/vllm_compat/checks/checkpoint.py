"""A model's own files come first: their faults fail every cell that would load them."""

from __future__ import annotations

from collections.abc import Callable

from ..bench import Bench
from ..checkpoint.faults import Cause, Fault, Symptom
from ..checkpoint.inspection import Inspection
from ..crash import Crash
from ..errors import NoUsableGpu, Unsupported, Untested
from ..matrix.cells import Cell
from ..repro import checkpoint_scripts
from ..repro.fix import Fix
from ..results import Finding, Outcome
from . import adapter


def run(cell: Cell, bench: Bench, run_engine: Callable[[], Outcome]) -> Outcome:
    assert cell.model is not None
    if bench.broken_by:
        return run_engine()
    inspection = bench.inspection(cell.model)
    if inspection.errors:
        outcome = Outcome("pass", "")
    else:
        try:
            outcome = _with_engine(inspection, bench, run_engine)
        except NoUsableGpu:
            raise
        except (Untested, Unsupported) as stop:
            outcome = Outcome(stop.status, str(stop))
    is_own_cell = cell.check == "load" and not cell.live
    for fault in inspection.faults if is_own_cell else inspection.errors:
        report(fault, inspection, bench, outcome)
    outcome.covered = list(dict.fromkeys([*inspection.covered, *outcome.covered]))
    if is_own_cell:
        outcome.details["notes"] = [*inspection.notes, *outcome.details.get("notes", ())]
    return outcome


def report(fault: Fault, inspection: Inspection, bench: Bench, outcome: Outcome) -> None:
    cause, model = fault.cause, inspection.model
    owner = model.own_adapter if fault.in_adapter and model.own_adapter else model
    identity = owner.source, fault.message, fault.crash and fault.crash.cause
    finding = Finding.of(fault.code, identity, fault.severity, cause.layer, message=fault.message)
    finding.name, finding.error = cause.name, checkpoint_scripts.error_of(fault)
    if fault.crash:
        fault.crash.locate(finding)
    checkpoint_scripts.for_fault(bench.environment, inspection, fault).attach(finding, outcome)
    # The search for a fix replaces this with one that it has tried.
    if advice := (cause.change.summary if cause.change else cause.advice):
        Fix(advice, None, None, None).attach(finding, outcome)
    outcome.add(finding)


def _with_engine(
    inspection: Inspection, bench: Bench, run_engine: Callable[[], Outcome]
) -> Outcome:
    outcome = run_engine()
    if outcome.status == "fail" and inspection.model.own_adapter:
        adapter.name_ignored_setting(inspection.model, bench, outcome)
    if outcome.status != "pass":
        return outcome
    if inspection.model.real_weights and inspection.weights:
        outcome.covered.insert(0, "full-size-load")
    elif inspection.crash:
        _judge_at_full_size(inspection.crash, inspection, bench, outcome)
    if inspection.doubt and outcome.status == "pass":
        outcome.status, outcome.reason = "untested", inspection.doubt
    return outcome


def _judge_at_full_size(
    crash: Crash, inspection: Inspection, bench: Bench, outcome: Outcome
) -> None:
    """The miniature works, and the full-size load crashed through no fault of the files."""
    trial = bench.trial(inspection.model)
    if not inspection.is_our_limit:
        with bench.worker.job(bench.settings.timeout) as job:
            arguments = {"folder": str(trial.subject.folder), "options": trial.options}
            control = job.call("full_size.load", adapter=None, **arguments)
        if not control["crash"]:  # Then the size made the difference, and not the meta device.
            trial.rule_out_others(crash)
            layer = "vllm" if inspection.has_expected_tensors else "checkpoint"
            cause = Cause("config.json", "A miniature of the model runs.", layer=layer)
            fault = Fault(
                Symptom.CRASH, cause, "At its real size, vLLM cannot load it.", crash=crash
            )
            report(fault, inspection, bench, outcome)
            return
    if not inspection.has_expected_tensors:
        raise Untested(
            f"A miniature works, but the checkpoint's own tensors could not be loaded here ({crash})."
        )
    outcome.details.setdefault("notes", []).append(
        f"it could not be loaded at full size here ({crash}); "
        "its tensors have the names and shapes that transformers expects"
    )
