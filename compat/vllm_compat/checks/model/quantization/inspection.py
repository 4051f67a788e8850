"""Add a quantized model's own load to the inspection of its files."""

import dataclasses
import tempfile
from pathlib import Path

from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Unsupported, Untested
from vllm_compat.inputs.models import Model
from ..checkpoint.faults import Fault, Symptom
from ..checkpoint.full_size import FullSize
from ..checkpoint.inspection import Inspection, inspection_of
from . import crashes, silent
from .attempts import Attempt
from .cards import cards_to_try, named_card
from .unseen import unseen_quantization

COVERED = "quantization-without-kernels"


def whole_inspection(workspace: Workspace, model: Model) -> Inspection:
    """The inspection of the files, and of any quantization."""
    if not model.is_quantized:
        return inspection_of(workspace, model)
    key = model.fingerprint, named_card(workspace)
    return workspace.latest("quantization", key, lambda: _inspect(workspace, model))


def _inspect(workspace: Workspace, model: Model) -> Inspection:
    files = inspection_of(workspace, model)
    if files.errors:
        return files
    lists = {name: list(getattr(files, name)) for name in ("faults", "covered", "notes")}
    inspection = dataclasses.replace(files, **lists)  # type: ignore[arg-type]
    with tempfile.TemporaryDirectory(dir=workspace.worker.scratch) as scratch:
        try:
            _judge(workspace, inspection, Path(scratch))
        except Unsupported as stop:
            inspection.refusal = stop
        except (Untested, Crash) as stop:
            why = f"Its quantization was not judged. {stop}"
            inspection.doubt = inspection.unjudged = why
    return inspection


def _judge(workspace: Workspace, inspection: Inspection, scratch: Path) -> None:
    model, stopped = inspection.model, list[Attempt]()

    def plain() -> FullSize:
        own = Path(tempfile.mkdtemp(dir=scratch))
        return FullSize(workspace.worker, model.unquantized, None, workspace.settings, own)

    for card in cards_to_try(workspace):
        attempt = Attempt(workspace, model, card, scratch)
        inspection.on_card = attempt.on_card
        if not attempt.load.crash:
            if cause := unseen_quantization(attempt):
                consequence = "vLLM builds every layer for unquantized weights."
                inspection.faults.append(Fault(Symptom.UNSEEN, cause, consequence, is_on_card=True))
                return
            if attempt.weights:
                inspection.faults += silent.faults(attempt, plain(), inspection.notes)
                inspection.unfilled = attempt.load.unfilled
            else:
                inspection.faults += silent.not_spared(attempt)
            _record(inspection, attempt, stopped)
            return
        if not stopped and _is_real(attempt) and (fault := crashes.of_the_files(attempt, plain())):
            break
        stopped.append(attempt)
        if not crashes.may_be_the_cards(attempt):
            fault = None
            break
    else:
        fault = None
    if fault is None:
        # A limit of ours on any card leaves it open whether the release takes the model.
        for attempt in stopped:
            crashes.rule_out_our_limits(attempt)
        attempt = stopped[-1] if stopped[-1].load.stage == "weights" else stopped[0]
        inspection.on_card = attempt.on_card
        fault = crashes.of_the_rest(attempt, plain())
    inspection.faults.append(fault)
    inspection.covered += ["full-size-load"] if attempt.load.stage == "weights" else []


def _is_real(attempt: Attempt) -> bool:
    try:
        crashes.rule_out_our_limits(attempt)
    except Untested:
        return False
    return True


def _record(inspection: Inspection, attempt: Attempt, stopped: list[Attempt]) -> None:
    """Say what was covered, or raise if the load showed nothing about the quantization."""
    load = attempt.load
    if not (attempt.weights or load.quantized_layers):
        raise Untested("vLLM quantizes no layer by its config alone; name a folder with weights.")
    if attempt.weights:
        inspection.covered.insert(0, "full-size-load")
    if not load.quantized_layers:
        inspection.card_notes.append("vLLM loads it without any quantized layer")
        return
    inspection.covered.append(COVERED)
    done = "tensors were loaded" if attempt.weights else "layers were built"
    which = "the" if attempt.card == named_card(attempt.workspace) else "an assumed"
    inspection.card_notes.append(
        f"its quantized {done} ({load.method}) at full size for {which} {attempt.card.name}; "
        "no quantized kernel ran, and the miniature is unquantized"
    )
    inspection.card_notes += [
        f"it does not load for the {other.card.name} ({other.load.crash})"
        if _is_real(other)
        else f"it could not be tried for the {other.card.name} ({other.load.crash})"
        for other in stopped
    ]
