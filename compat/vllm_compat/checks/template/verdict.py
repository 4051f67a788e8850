"""Survey one template, and turn its faults into findings."""

import contextlib
import dataclasses
from typing import Any

from vllm_compat.checks.fault import Fault
from vllm_compat.checks.script import Script
from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Unsupported, Untested
from vllm_compat.core.results import Finding, Outcome
from vllm_compat.inputs.models import Model
from vllm_compat.inputs.templates import as_variants, templates_in
from vllm_compat.matrix.cells import Cell
from . import scripts
from .faults import RUNAWAY, Rendering, TemplateFault
from .renderer import CONTROL_REQUEST, Renderer, UnusableTokenizer, renderer_for
from .smaller_requests import smallest_request
from .survey import Survey, Witness
from .tokens import token_faults

SENTENCES = {
    "template.crash": "Rendering crashes",
    "template.refused": "The conversation is refused",
    RUNAWAY: "Rendering does not end, or outgrows its limits",
    "template.lost": "The prompt silently loses {label}",
    "template.garbled": "The prompt has {label}",
    "template.doubled-bos": "The prompt starts with {label} twice",
    "template.unknown-marker": "The tokenizer has no token for the turn marker {label}",
    "template.no-stop": "Answers end with {label}, which generation does not stop on",
}
WITHOUT_TOKENIZER = (
    "checked without a tokenizer, so not for a doubled BOS, unknown markers or the stop token"
)
ODDLY_SAVED = (
    "save {} as UTF-8 without a byte order mark, or transformers will misread it; "
    "the verdict is for the file saved so"
)


def judge(cell: Cell, workspace: Workspace) -> Outcome:
    model = cell.model or (cell.template.model if cell.template else None)
    if cell.template is None and model and model.folder:
        if not (model.has_tokenizer or templates_in(model.folder)):
            raise Untested("The model has no tokenizer or template; name one with --template.")
    outcome = Outcome("pass", "", details={"notes": []})
    text_only = [_without_media(request) for request in cell.conversations]
    if text_only != cell.conversations:
        outcome.add_gap("media", "Parts of your conversations that are not text were left out.")
    cell = dataclasses.replace(cell, conversations=text_only)
    renderer = _open(workspace, model, str(cell.via), outcome)
    has_tokenizer = renderer.subject.model.has_tokenizer
    outcome.details["notes"] += [] if has_tokenizer else [WITHOUT_TOKENIZER]
    outcome.details["notes"] += map(ODDLY_SAVED.format, renderer.subject.model.oddly_saved)
    if cell.template is None or cell.template.model is model is not None:
        survey = Survey(cell, renderer, as_variants(renderer.tokenizer["template"]), True)
    else:
        survey = Survey(cell, renderer, cell.template.variants, False)
    if not survey.variants and not _release_supplies_one(survey):
        _report_missing(survey, outcome)
        return outcome
    survey.run()
    witnesses = list(survey.witnesses.values())
    if has_tokenizer:
        witnesses += _token_witnesses(survey, outcome)
    outcome.reason = f"No error in {survey.tried} conversations."
    outcome.details["capabilities"] = survey.capabilities
    survey.reported = dict(_report(witness, survey, outcome) for witness in witnesses)
    workspace.keep("survey", cell.id, survey)
    if survey.is_bundled and model:
        _report_conflict(model, renderer, outcome)
    _account_for_skipped(survey, outcome)
    if survey.runaways:
        renderer.job.end()
    return outcome


def _account_for_skipped(survey: Survey, outcome: Outcome) -> None:
    """Add a gap for what a crash left unchecked. If it ended the process, withhold a pass."""
    if crash := survey.renderer.ended_by:
        reason = f"A rendering did not finish ({crash}), so nothing was rendered after it."
        if outcome.status == "pass":
            raise Untested(reason)
        outcome.add_gap("conversations", reason)
    elif survey.skipped:
        outcome.add_gap(
            "conversations",
            f"{len(survey.skipped)} of the prompts could not be searched for lost or garbled text, "
            f"since the template crashes once we mark the text ({survey.skipped[0]}).",
        )


def _open(workspace: Workspace, model: Model | None, via: str, outcome: Outcome) -> Renderer:
    """Return a renderer with the model's tokenizer, or with a generated one if that does not load."""
    if model is None or model.folder is None:
        return renderer_for(workspace, model, via)
    if model.has_tokenizer:
        try:
            return renderer_for(workspace, model, via)
        except (UnusableTokenizer, Unsupported) as stop:
            outcome.add_gap("tokenizer", f"Only its template was used. {str(stop)[:200]}")
    return renderer_for(workspace, dataclasses.replace(model, only_template=True), via)


def _without_media(request: dict[str, Any]) -> dict[str, Any]:
    """Return the request with only its text, since vLLM would fetch an image from any address."""

    def text_of(parts: list[Any]) -> list[Any]:
        kinds = ("text", "thinking", "refusal")
        return [part for part in parts if isinstance(part, str) or part.get("type") in kinds]

    messages = [
        {**m, "content": text_of(m["content"])} if isinstance(m.get("content"), list) else m
        for m in request["messages"]
    ]
    return {**request, "messages": messages}


def _token_witnesses(survey: Survey, outcome: Outcome) -> list[Witness]:
    try:
        faults = list(token_faults(survey.renderer, survey.template_for({})))
    except Crash as crash:
        reason = f"The BOS, the markers and the stop token were not checked ({crash})."
        outcome.add_gap("tokenizer", reason)
        return []
    new_codes = set()
    if base := survey.cell.base:
        with contextlib.suppress(Crash):  # A base that crashes handles nothing.
            of_base = {fault.code for fault in token_faults(survey.renderer, base.text_for({}))}
            new_codes = {fault.code for fault in faults} - of_base
    witnesses = []
    for fault in faults:
        why = "the base handles it" if fault.code in new_codes else ""
        # Some models were trained on markers that are spelt out as ordinary text.
        severity = "warning" if fault.code == "template.unknown-marker" and not why else "error"
        witnesses.append(Witness(fault, fault.evidence.request, severity, why))
    return witnesses


def _report(witness: Witness, survey: Survey, outcome: Outcome) -> tuple[str, TemplateFault]:
    """Add the finding. Return its id, and the fault as the smallest conversation shows it."""
    request, fault = witness.request, witness.fault
    layer = "checkpoint" if fault.code == "template.no-stop" else "template"
    if fault in survey.witnesses and fault.code != RUNAWAY:
        request, fault = smallest_request(request, fault, survey.faults)
        if survey.is_vllms_doing(fault, request):
            layer = "client" if fault.code == "template.refused" else "vllm"
    is_before_template = layer in ("client", "vllm")
    sentence = SENTENCES[fault.code].format(label=fault.evidence.label)
    line = survey.line_of(fault)
    sentence += f" at line {line} of the template" if line else ""
    sentence += " before the template sees it" if is_before_template else ""
    finding = dataclasses.replace(
        fault,
        cause=(None if is_before_template else survey.source, *fault.cause),
        message=sentence + (f", and {witness.why}." if witness.why else "."),
        severity=witness.severity,
        layer=layer,
        error=scripts.error_of(fault),
        script=scripts.for_fault(survey, fault),
        details={"request": request},
    ).report(outcome)
    finding.file, finding.line = _file_of(survey.cell) if layer == "template" else None, line
    if survey.cell.base and not survey.renderer.ended_by and fault.code != RUNAWAY:
        finding.details["diff"] = survey.diff_from_base(request)
    return finding.id, fault


def _file_of(cell: Cell) -> str | None:
    owner = cell.template or cell.model
    return owner.source if owner else None


def _release_supplies_one(survey: Survey) -> bool:
    """Return whether vLLM has a template for a model that has none, as it does for a few.

    The catch-all default of old transformers does not count.
    """
    if not survey.is_bundled or survey.renderer.tokenizer["falls_back_to_default"]:
        return False
    return not any(f.crash and f.code != RUNAWAY for f in survey.faults(CONTROL_REQUEST))


def _report_missing(survey: Survey, outcome: Outcome) -> None:
    cell, folder, file = survey.cell, survey.renderer.subject.model.folder, _file_of(survey.cell)
    names = templates_in(folder) if folder and survey.is_bundled else {}
    if unread := [name for name in names if name.endswith(".jinja")]:
        version = survey.renderer.job.worker.environment.packages["transformers"]
        message = f"transformers {version} is too old to read the template in {unread[0]}."
    else:
        message = (
            f"{file} has no chat template, so chat requests cannot be served as it was trained."
        )
    # A base model that nobody means to chat with is complete without one.
    is_wanted = unread or cell.template or cell.base or cell.conversations or cell.required
    outcome.status, outcome.reason = "unsupported", message
    severity = "error" if is_wanted else "warning"
    layer, shown = "transformers" if unread else "checkpoint", Rendering(CONTROL_REQUEST)
    fault = Fault("template.missing", file, message, severity, layer, evidence=shown)
    _add(fault, scripts.for_fault(survey, fault), outcome).file = file


def _report_conflict(model: Model, renderer: Renderer, outcome: Outcome) -> None:
    found = templates_in(model.folder) if model.folder else {}
    texts = {name: variants.get("default", "").strip() for name, variants in found.items()}
    names = ("chat_template.jinja", "tokenizer_config.json")
    if all(name in texts for name in names) and texts[names[0]] != texts[names[1]]:
        message = f"{names[0]} and {names[1]} hold different templates, so the prompt depends on the transformers version."
        file, shown = model.source, Rendering({})
        fault = Fault("template.conflict", file, message, "warning", "checkpoint", evidence=shown)
        _add(fault, scripts.for_conflict(renderer, fault), outcome).file = file


def _add(fault: TemplateFault, script: Script, outcome: Outcome) -> Finding:
    return dataclasses.replace(fault, error=scripts.error_of(fault), script=script).report(outcome)
