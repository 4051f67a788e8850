"""Survey one template, and turn its faults into findings."""

import dataclasses
from typing import Any

from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.errors import Unsupported, Untested
from vllm_compat.core.results import Finding, Outcome
from vllm_compat.inputs.models import Model
from vllm_compat.inputs.templates import as_variants, templates_in
from vllm_compat.matrix.cells import Cell
from . import scripts
from .faults import Fault
from .renderer import CONTROL_REQUEST, Renderer, UnusableTokenizer, renderer_for
from .shrinking import shrink
from .survey import Survey, Witness
from .tokens import token_faults

SENTENCES = {
    "template.crash": "Rendering crashes",
    "template.refused": "The conversation is refused",
    "template.runaway": "Rendering does not end, or outgrows its limits",
    "template.lost": "The prompt silently loses {what}",
    "template.garbled": "The prompt has {what}",
    "template.doubled-bos": "The prompt starts with {what} twice",
    "template.unknown-marker": "The tokenizer has no token for the turn marker {what}",
    "template.no-stop": "Answers end with {what}, which generation does not stop on",
}
WITHOUT_TOKENIZER = (
    "checked without a tokenizer, so not for a doubled BOS, unknown markers or the stop token"
)
WITHOUT_MEDIA = (
    "images, audio and other parts that are not text were left out of your conversations"
)
ODDLY_SAVED = (
    "save {} as UTF-8 without a byte order mark, or transformers will misread it; "
    "the verdict is for the file saved so"
)


def run(cell: Cell, workspace: Workspace) -> Outcome:
    model = cell.model or (cell.template.model if cell.template else None)
    if cell.template is None and model and model.folder:
        if not (model.has_tokenizer or templates_in(model.folder)):
            raise Untested("The model has no tokenizer or template; name one with --template.")
    text_only = [_without_media(request) for request in cell.conversations]
    notes = [WITHOUT_MEDIA] if text_only != cell.conversations else []
    cell = dataclasses.replace(cell, conversations=text_only)
    is_own = cell.template is None or cell.template.model is model is not None
    renderer = _open(workspace, model, str(cell.via), notes)
    has_tokenizer = renderer.subject.model.has_tokenizer
    notes += [] if has_tokenizer else [WITHOUT_TOKENIZER]
    notes += map(ODDLY_SAVED.format, renderer.subject.model.oddly_saved)
    own = as_variants(renderer.tokenizer["template"])
    survey = Survey(
        cell, renderer, cell.template.variants if cell.template and not is_own else own, is_own
    )
    outcome = Outcome("pass", "", details={"notes": notes})
    if not survey.variants and not _release_supplies_one(survey):
        _report_missing(survey, outcome)
        return outcome
    survey.run()
    witnesses = list(survey.witnesses.values())
    if has_tokenizer and renderer.job.is_alive:
        witnesses += _token_witnesses(survey)
    outcome.reason = f"No error in {survey.tried} conversations."
    outcome.details["capabilities"] = survey.capabilities
    survey.reported = dict(_report(witness, survey, outcome) for witness in witnesses)
    workspace.keep("survey", cell.id, survey)
    if is_own and model:
        _report_conflict(model, renderer, outcome)
    if any(witness.fault.code == "template.runaway" for witness in witnesses):
        renderer.job.end()
    return outcome


def _open(workspace: Workspace, model: Model | None, via: str, notes: list[str]) -> Renderer:
    """With as much of the model as this environment can use."""
    if model is None or model.folder is None:
        return renderer_for(workspace, model, via)
    if model.has_tokenizer:
        try:
            return renderer_for(workspace, model, via)
        except (UnusableTokenizer, Unsupported) as stop:
            notes.append(f"only its template was used. {str(stop)[:200]}")
    return renderer_for(workspace, dataclasses.replace(model, only_template=True), via)


def _without_media(request: dict[str, Any]) -> dict[str, Any]:
    """vLLM would fetch them, from wherever the file says."""

    def text_of(parts: list[Any]) -> list[Any]:
        return [
            p
            for p in parts
            if isinstance(p, str) or p.get("type") in ("text", "thinking", "refusal")
        ]

    messages = [
        {**m, "content": text_of(m["content"])} if isinstance(m.get("content"), list) else m
        for m in request["messages"]
    ]
    return {**request, "messages": messages}


def _token_witnesses(survey: Survey) -> list[Witness]:
    base = survey.cell.base
    of_base = list(token_faults(survey.renderer, base.text_for({}))) if base else []
    witnesses = []
    for fault in token_faults(survey.renderer, survey.template_for({})):
        # Some models were trained on markers that are spelt out as ordinary text.
        is_doubtful = fault.code == "template.unknown-marker"
        is_new = base is not None and all(other.code != fault.code for other in of_base)
        severity = "warning" if is_doubtful and not is_new else "error"
        witnesses.append(
            Witness(fault, fault.shown_by, severity, "the base handles it" if is_new else "")
        )
    return witnesses


def _report(witness: Witness, survey: Survey, outcome: Outcome) -> tuple[str, Fault]:
    """Add the finding. Return its id, and the fault as the smallest conversation shows it."""
    request, fault = witness.request, witness.fault
    layer = "checkpoint" if fault.code == "template.no-stop" else "template"
    if fault in survey.witnesses and fault.code != "template.runaway":
        request, fault = shrink(request, fault, survey.faults)
        if survey.is_vllms_doing(fault, request):
            layer = "client" if fault.code == "template.refused" else "vllm"
    sentence = SENTENCES[fault.code].format(what=fault.what)
    line = survey.line_of(fault)
    sentence += f" at line {line} of the template" if line else ""
    sentence += " before the template sees it" if layer in ("client", "vllm") else ""
    finding = Finding.of(
        fault.code,
        (survey.source if layer in ("template", "checkpoint") else None, fault.what, fault.line),
        witness.severity,
        layer,
        message=sentence + (f", and {witness.why}." if witness.why else "."),
        error=scripts.error_of(fault),
        name=fault.piece,
        file=_file_of(survey.cell) if layer == "template" else None,
        line=line,
        details={"request": request},
    )
    if fault.crash:
        finding.details.update(fault.crash.evidence)
    if survey.cell.base and survey.renderer.job.is_alive and fault.code != "template.runaway":
        finding.details["diff"] = survey.diff_from_base(request)
    outcome.add(finding)
    scripts.for_fault(survey, fault).attach(finding, outcome)
    return finding.id, fault


def _file_of(cell: Cell) -> str | None:
    owner = cell.template or cell.model
    return owner.source if owner else None


def _release_supplies_one(survey: Survey) -> bool:
    """vLLM has templates for a few models. Old transformers' catch-all default does not count."""
    if not survey.is_own or survey.renderer.tokenizer["falls_back_to_default"]:
        return False
    return not any(fault.crash for fault in survey.faults(CONTROL_REQUEST))


def _report_missing(survey: Survey, outcome: Outcome) -> None:
    cell, model = survey.cell, survey.renderer.subject.model
    unread = (
        [name for name in templates_in(model.folder) if name.endswith(".jinja")]
        if model.folder and survey.is_own
        else []
    )
    version = survey.renderer.job.worker.environment.packages["transformers"]
    # A base model that nobody means to chat with is complete without one.
    is_wanted = unread or cell.template or cell.base or cell.conversations or cell.required
    message = (
        f"transformers {version} is too old to read the template in {unread[0]}."
        if unread
        else f"{_file_of(cell)} has no chat template, so chat requests cannot be served as it was trained."
    )
    layer = "transformers" if unread else "checkpoint"
    severity = "error" if is_wanted else "warning"
    fault = Fault("template.missing", "", shown_by=CONTROL_REQUEST)
    finding = Finding.of(
        fault.code,
        _file_of(cell),
        severity,
        layer,
        message=message,
        error=scripts.error_of(fault),
        file=_file_of(cell),
    )
    outcome.status, outcome.reason = "unsupported", message
    outcome.add(finding)
    scripts.for_fault(survey, fault).attach(finding, outcome)


def _report_conflict(model: Model, renderer: Renderer, outcome: Outcome) -> None:
    found = templates_in(model.folder) if model.folder else {}
    texts = {name: variants.get("default", "").strip() for name, variants in found.items()}
    names = ("chat_template.jinja", "tokenizer_config.json")
    if all(name in texts for name in names) and texts[names[0]] != texts[names[1]]:
        message = f"{names[0]} and {names[1]} hold different templates, so the prompt depends on the transformers version."
        fault = Fault("template.conflict", "")
        finding = Finding.of(
            fault.code,
            model.source,
            "warning",
            "checkpoint",
            message=message,
            error=scripts.error_of(fault),
            file=model.source,
        )
        outcome.add(finding)
        scripts.for_conflict(renderer, fault).attach(finding, outcome)
