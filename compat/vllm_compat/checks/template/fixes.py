"""Fixes for a template: the base's template, or the other content format."""

import dataclasses
from collections.abc import Iterator

from vllm_compat.checks.fix import Fix
from vllm_compat.checks.flags import as_flags
from vllm_compat.core.results import Finding, Outcome
from . import scripts
from .survey import Survey


def search(survey: Survey, outcome: Outcome) -> Iterator[tuple[Finding, Fix]]:
    """Yield each error with the first change after which no conversation has an error."""
    errors = (f for f in outcome.findings if f.severity == "error" and f.id in survey.reported)
    mendable = [finding for finding in errors if survey.reported[finding.id] in survey.witnesses]
    if not mendable or survey.runaways:
        return
    for fix, changed in _candidates(survey):
        if not survey.renderer.job.is_alive:
            return
        changed.run()
        is_whole = not (changed.skipped or changed.renderer.ended_by)
        mended = [f for f in mendable if survey.reported[f.id] not in changed.witnesses]
        if mended and is_whole and all(w.severity != "error" for w in changed.witnesses.values()):
            for finding in mended:
                script = scripts.for_fault(changed, survey.reported[finding.id])
                yield finding, dataclasses.replace(fix, script=script)
            return


def _candidates(survey: Survey) -> Iterator[tuple[Fix, Survey]]:
    cell, renderer = survey.cell, survey.renderer
    if cell.base and cell.base.variants:
        is_file = cell.base.source.endswith(".jinja") and renderer.via == "vllm"
        serve = as_flags({"chat_template": cell.base.source}) if is_file else None
        summary = f"Use the template of {cell.base.source}."
        yield Fix(summary, None, serve, None), Survey(cell, renderer, cell.base.variants, False)
    for name in ("string", "openai") if renderer.via == "vllm" else ():
        formatting = dataclasses.replace(renderer, content_format=name)
        changed = Survey(cell, formatting, survey.variants, survey.is_bundled)
        summary = f"Tell vLLM that the template takes content in the {name!r} format."
        serve = as_flags({"chat_template_content_format": name})
        python = f"llm.chat(messages, chat_template_content_format={name!r})"
        yield Fix(summary, python, serve, None), changed
