"""The template that a training tool writes into the models that it exports."""

import ast
import re

from vllm_compat.inputs.exporters import TEMPLATE_TABLE
from . import sources
from .case import Case
from .reading.names import squeezed

PROJECT = "llamafactory"
MODEL_TABLE = "llamafactory/extras/constants.py"


def template_name(case: Case, version: str) -> str | None:
    """Return the template that the report names, or else this release's for the model's family."""
    named = case.report.template
    defined = sources.text(PROJECT, version, TEMPLATE_TABLE)
    if named and f'name="{named}"' in defined:
        return named
    templates = _by_model(version)
    for model in case.report.models:
        if found := _nearest(model, templates):
            case.account.note(
                "inferred", f"The template is {found[1]}, which {PROJECT} gives {found[0]}."
            )
            return found[1]
    return None


def _by_model(version: str) -> dict[str, str]:
    module = sources.syntax(sources.text(PROJECT, version, MODEL_TABLE))
    calls = [node for node in (ast.walk(module) if module else ()) if isinstance(node, ast.Call)]
    templates = {}
    for given in ({keyword.arg: keyword.value for keyword in call.keywords} for call in calls):
        models, template = given.get("models"), given.get("template")
        if isinstance(models, ast.Dict) and isinstance(template, ast.Constant):
            names = (key.value for key in models.keys if isinstance(key, ast.Constant))
            templates.update({str(name): str(template.value) for name in names})
    return templates


def _nearest(model: str, templates: dict[str, str]) -> tuple[str, str] | None:
    """Return the listed model that is most like the reporter's, and its template."""
    theirs, words = squeezed(model), set(re.findall("[a-z0-9]+", model.lower()))

    def likeness(name: str) -> tuple[int, int]:
        family = squeezed(re.split(r"-\d[\d.x]*[BM]\b", name)[0])
        if squeezed(name) in theirs:
            return 2, len(squeezed(name))
        if len(family) > 2 and family in theirs:
            return 1, len(family)
        # "glm-9b-chat" leaves the generation out.
        first, *rest = re.findall("[a-z0-9]+", name.lower())
        return 0, len(words & set(rest)) if first in words and len(words & set(rest)) > 1 else 0

    best = max(templates, key=likeness, default=None)
    return (best, templates[best]) if best and likeness(best)[1] else None
