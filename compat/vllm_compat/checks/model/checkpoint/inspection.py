"""Everything that is checked on the checkpoint's own files, before any miniature is made."""

import contextlib
import dataclasses
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Unsupported, Untested
from vllm_compat.inputs.models import Model
from vllm_compat.inputs.weights import Weights
from vllm_compat.runtime.cards import NamedCard
from ..engine.portable import portable
from . import config_search, file_causes, loading, values
from .adapter import AdapterLoad
from .faults import Fault, Symptom
from .full_size import Expected, FullSize, Load
from .spelling import Reading
from .tensor_causes import DERIVED


@dataclass(frozen=True)
class OnCard:
    """What a reproduction needs to load a quantized model for a described card."""

    card: NamedCard
    options: dict[str, Any]
    config: dict[str, Any]
    weights: Weights | None
    pins: tuple[str, ...]


@dataclass
class Inspection:
    model: Model
    faults: list[Fault] = field(default_factory=list)
    covered: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Why the cell cannot pass, even if its miniature does.
    doubt: str | None = None
    # A crash at full size that the checkpoint's files do not explain. The miniature may.
    crash: Crash | None = None
    is_our_limit: bool = False
    has_expected_tensors: bool = False
    # The keys that say what the config means, in the words of the release's transformers.
    respelling: dict[str, Any] = field(default_factory=dict)
    # What a reproduction needs to do the same.
    options: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    weights: Weights | None = None
    adapter: Weights | None = None
    unfilled: list[str] = field(default_factory=list)
    stand_in: Expected | None = None
    # The `quantization` package fills these in. Every cell of the model has the notes.
    on_card: OnCard | None = None
    card_notes: list[str] = field(default_factory=list)
    refusal: Unsupported | None = None
    unjudged: str | None = None

    @property
    def errors(self) -> list[Fault]:
        return [fault for fault in self.faults if fault.severity == "error"]


def inspection_of(workspace: Workspace, model: Model) -> Inspection:
    """The inspection that a model's cells share."""
    return workspace.latest("inspection", model.fingerprint, lambda: _inspect(workspace, model))


def has_quantized_files(model: Model) -> bool:
    """Whether it was saved quantized, rather than being quantized as it loads."""
    return dataclasses.replace(model, options={}).is_quantized


def _inspect(workspace: Workspace, model: Model) -> Inspection:
    worker, gpu, settings = workspace.worker, workspace.gpu, workspace.settings
    inspection = Inspection(model)
    if model.reference or not (model.folder or model.own_adapter):  # We made all of it ourselves.
        return inspection
    if model.has_weights:
        weights = Weights(model)
        inspection.weights = weights if weights.files or not model.on_hub else None
    inspection.adapter = Weights(model.own_adapter) if model.own_adapter else None
    loads: dict[bool, Load] = {}
    with (
        tempfile.TemporaryDirectory(dir=worker.scratch) as scratch,
        # What stops these stops the miniature too, which says why.
        contextlib.suppress(Crash, Untested, Unsupported),
    ):
        full = FullSize(worker, model.unquantized, gpu, settings, Path(scratch))
        _run_loaders(full, inspection, loads)
    for own in filter(None, (inspection.weights, inspection.adapter)):
        _read_files(inspection, own, loads.get(own.model.is_adapter))
    if model.folder and not inspection.weights:
        inspection.notes.append("it has no weights, so only a miniature of its config was loaded")
    return inspection


def _run_loaders(full: FullSize, inspection: Inspection, loads: dict[bool, Load]) -> None:
    """`loads` gets each load that finished, by whether it was the adapter's."""
    inspection.options = portable(full.options, full.model, full.gpu)
    inspection.config = full.subject.config
    if full.model.folder:
        reading = Reading(full)
        inspection.faults += reading.faults(inspection.notes)
        inspection.doubt, inspection.respelling = reading.doubt, reading.respelling
    # Quantized tensors are loaded for a card, and an adapter here meets a stand-in for them.
    if weights := None if has_quantized_files(inspection.model) else inspection.weights:
        folder = full.stage(weights)
        load = full.load(folder)
        if load.crash:
            _judge_crash(full, inspection, weights, load)
            return
        loads[False], inspection.unfilled = load, load.unfilled
        inspection.faults += loading.silent_faults(full, weights, load, inspection.notes)
        inspection.covered.append("full-size-load")
    if inspection.adapter and not inspection.errors:
        base = folder if weights else full.ideal_folder
        inspection.stand_in = None if weights else full.expected
        attempt = base and AdapterLoad(full, base, weights, inspection.adapter)
        if attempt and attempt.has_run:
            inspection.faults += attempt.faults()
            inspection.covered.append("adapter-load")
            loads[True] = attempt.load
        else:
            why = f" ({attempt.load.crash})" if attempt else ""
            inspection.doubt = f"The adapter's own tensors could not be loaded at full size{why}."


def _judge_crash(full: FullSize, inspection: Inspection, weights: Weights, load: Load) -> None:
    assert load.crash is not None
    if any(fault.crash for fault in inspection.faults):  # The config's spelling explains it.
        return
    if load.stage == "weights" and (fault := loading.crash_fault(full, weights, load)):
        inspection.faults.append(fault)
        inspection.covered.append("full-size-load")
        return
    inspection.crash, inspection.is_our_limit = load.crash, full.is_our_limit(load.crash)
    if full.expected:
        misfits = config_search.misfits(weights.shapes, full.expected)
        inspection.has_expected_tensors = all(map(DERIVED.search, misfits))
    if inspection.adapter:
        inspection.doubt = f"The adapter's base could not be loaded at full size ({load.crash})."


def _read_files(inspection: Inspection, weights: Weights, load: Load | None) -> None:
    """Damage and NaN count whether or not a loader could be run."""
    is_adapter = weights.model.is_adapter
    if cause := file_causes.damage(weights):
        if not any(fault.cause == cause for fault in inspection.faults) and load is None:
            fault = Fault(Symptom.DAMAGED, cause, "", in_adapter=is_adapter, place=cause.name)
            inspection.faults.append(fault)
        return
    tensors = list(weights.tensors.values())
    if load and not load.crash:
        tensors = [stored for source in sorted(load.used) if (stored := weights.find(*source))]
    found = values.find_faults(weights, tensors, inspection.notes)
    # Beside another error, only NaN is news: it will still be there when that is mended.
    is_clean = not inspection.errors
    inspection.faults += [f for f in found if is_clean or f.symptom is Symptom.NOT_FINITE]
    if not is_adapter:
        inspection.covered.append("weights" if weights.model.real_weights else "weights-sampled")
