"""Fixes for a template: the base's template, or the other content format."""

import dataclasses
from collections.abc import Iterator

from vllm_compat.checks.fix import Fix
from vllm_compat.checks.flags import as_flags
from . import scripts
from .faults import TemplateFault
from .survey import Survey


@dataclasses.dataclass(frozen=True)
class Remedy:
    summary: str
    python: str | None
    serve: str | None
    survey: Survey

    def mends(self, fault: TemplateFault) -> bool:
        """Return whether the fault is gone with this change."""
        return fault not in self.survey.witnesses

    def for_fault(self, fault: TemplateFault) -> Fix:
        return Fix(self.summary, self.python, self.serve, scripts.for_fault(self.survey, fault))


def search(survey: Survey) -> Remedy | None:
    """Return the first change with which no conversation has an error."""
    errors = {fault for fault, witness in survey.witnesses.items() if witness.severity == "error"}
    if not errors or survey.runaways or not survey.renderer.job.is_alive:
        return None
    for remedy in _candidates(survey):
        remedy.survey.run()
        if remedy.survey.renderer.ended_by:
            return None
        left = remedy.survey.witnesses.values()
        is_clean = not remedy.survey.skipped and all(w.severity != "error" for w in left)
        if is_clean and any(map(remedy.mends, errors)):
            return remedy
    return None


def _candidates(survey: Survey) -> Iterator[Remedy]:
    cell, renderer = survey.cell, survey.renderer
    if cell.base and cell.base.variants:
        is_file = cell.base.source.endswith(".jinja") and renderer.via == "vllm"
        serve = as_flags({"chat_template": cell.base.source}) if is_file else None
        summary = f"Use the template of {cell.base.source}."
        yield Remedy(summary, None, serve, Survey(cell, renderer, cell.base.variants, False))
    for name in ("string", "openai") if renderer.via == "vllm" else ():
        formatting = dataclasses.replace(renderer, content_format=name)
        changed = Survey(cell, formatting, survey.variants, survey.is_bundled)
        summary = f"Tell vLLM that the template takes content in the {name!r} format."
        serve = as_flags({"chat_template_content_format": name})
        yield Remedy(
            summary, f"llm.chat(messages, chat_template_content_format={name!r})", serve, changed
        )
