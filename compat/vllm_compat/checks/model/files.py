"""A model's own files come first: their faults fail every cell that would load them."""

from collections.abc import Callable

from vllm_compat.checks.fix import Fix
from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import NoUsableGpu, Unsupported, Untested
from vllm_compat.core.results import Finding, Outcome
from vllm_compat.matrix.cells import Cell
from vllm_compat_worker import protocol
from . import adapter
from .checkpoint.faults import Cause, Fault, Symptom
from .checkpoint.inspection import Inspection
from .engine.crash_rules import rule_out_others
from .engine.trial import trial_of
from .quantization.inspection import COVERED, whole_inspection
from .scripts import checkpoint_scripts


def run(cell: Cell, workspace: Workspace, run_engine: Callable[[], Outcome]) -> Outcome:
    assert cell.model is not None
    if workspace.broken_by:
        return run_engine()
    if cell.model.reference and cell.model.is_quantized:
        raise Untested("An export is tried only without quantization; name the 16-bit model.")
    inspection = whole_inspection(workspace, cell.model)
    if inspection.errors:
        outcome = Outcome("pass", "", details={"blame": "checkpoint-files"})
    elif inspection.refusal:
        outcome = Outcome.of(inspection.refusal)
    else:
        try:
            outcome = _with_engine(inspection, workspace, run_engine)
        except NoUsableGpu:
            raise
        except (Untested, Unsupported) as stop:
            outcome = Outcome.of(stop)
    is_own_cell = cell.check == "load" and not cell.runnable
    for fault in inspection.faults if is_own_cell else inspection.errors:
        report(fault, inspection, workspace, outcome)
    outcome.covered = list(dict.fromkeys([*inspection.covered, *outcome.covered]))
    if is_own_cell:
        outcome.details["notes"] = [*inspection.notes, *outcome.details.get("notes", ())]
    if cell.model.is_quantized:
        _say_what_became_of_quantization(inspection, workspace, outcome)
    return outcome


def _say_what_became_of_quantization(
    inspection: Inspection, workspace: Workspace, outcome: Outcome
) -> None:
    notes = list(inspection.card_notes)
    if inspection.model.real_weights and workspace.gpu:  # Then the engine had the kernels.
        outcome.covered = [name for name in outcome.covered if name != COVERED]
        return
    if (why := inspection.unjudged) and why not in outcome.reason:
        notes.append(f"{why[0].lower()}{why[1:].removesuffix('.')}")
    if outcome.status == "pass" and COVERED in outcome.covered:
        outcome.reason += " That is without its quantization, of which no kernel ran."
    outcome.details["notes"] = [*notes, *outcome.details.get("notes", ())]


def report(fault: Fault, inspection: Inspection, workspace: Workspace, outcome: Outcome) -> None:
    cause, model = fault.cause, inspection.model
    owner = model.own_adapter if fault.in_adapter and model.own_adapter else model
    identity = owner.source, fault.message, fault.crash and fault.crash.cause
    finding = Finding.of(fault.code, identity, fault.severity, cause.layer, message=fault.message)
    finding.name, finding.error = cause.name, checkpoint_scripts.error_of(fault)
    if fault.crash:
        fault.crash.locate(finding)
    checkpoint_scripts.for_fault(workspace.environment, inspection, fault).attach(finding, outcome)
    # The search for a fix replaces this with one that it has tried.
    if advice := (cause.change.summary if cause.change else cause.advice):
        Fix(advice, None, None, None).attach(finding, outcome)
    outcome.add(finding)


def _with_engine(
    inspection: Inspection, workspace: Workspace, run_engine: Callable[[], Outcome]
) -> Outcome:
    outcome = run_engine()
    if outcome.status == "fail" and inspection.model.own_adapter:
        adapter.name_ignored_setting(inspection.model, workspace, outcome)
    if outcome.status != "pass":
        return outcome
    is_miniature = inspection.model.is_quantized and not workspace.gpu
    if inspection.model.real_weights and inspection.weights and not is_miniature:
        outcome.covered.insert(0, "full-size-load")
    elif inspection.crash:
        _judge_at_full_size(inspection.crash, inspection, workspace, outcome)
    if inspection.doubt and outcome.status == "pass":
        outcome.status, outcome.reason = "untested", inspection.doubt
    return outcome


def _judge_at_full_size(
    crash: Crash, inspection: Inspection, workspace: Workspace, outcome: Outcome
) -> None:
    """The miniature works, and the full-size load crashed through no fault of the files."""
    trial = trial_of(workspace, inspection.model)
    if not inspection.is_our_limit:
        with workspace.job() as job:
            control = job.call(
                protocol.load_at_full_size(trial.subject.folder, trial.options, None)
            )
        if not control["crash"]:  # Then the size made the difference, and not the meta device.
            rule_out_others(trial, crash)
            layer = "vllm" if inspection.has_expected_tensors else "checkpoint"
            cause = Cause("config.json", "A miniature of the model runs.", layer=layer)
            fault = Fault(
                Symptom.CRASH, cause, "At its real size, vLLM cannot load it.", crash=crash
            )
            report(fault, inspection, workspace, outcome)
            return
    if not inspection.has_expected_tensors:
        raise Untested(
            f"A miniature works, but the checkpoint's own tensors could not be loaded here ({crash}); try --real-weights."
        )
    outcome.details.setdefault("notes", []).append(
        f"it could not be loaded at full size here ({crash}); "
        "its tensors have the names and shapes that transformers expects"
    )
