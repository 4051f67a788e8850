"""A chat template carries every conversation into the prompt, whole."""

import itertools
from collections.abc import Iterator

from vllm_compat.checks.base import Check, Code
from vllm_compat.checks.context import Context
from vllm_compat.checks.fix import Fix
from vllm_compat.checks.model.check import LoadCheck
from vllm_compat.checks.model.self_test import self_test
from vllm_compat.core.errors import HarnessError, Killed, Untested
from vllm_compat.core.results import Finding, Outcome
from vllm_compat.inputs.models import PLAIN_MODEL
from vllm_compat.matrix.axes import Axes
from vllm_compat.matrix.cells import Cell, Needs
from . import fixes, verdict


class TemplateCheck(Check):
    name = "template"
    needs = Needs.ENVIRONMENT
    codes = (
        Code("template.crash", "rendering raises an error that nobody intended"),
        Code("template.refused", "the template or vLLM turns the conversation down on purpose"),
        Code("template.lost", "text of the conversation is not in the prompt"),
        Code(
            "template.garbled",
            "it is there as a Python repr, a literal `None`, or JSON encoded twice",
        ),
        Code("template.missing", "there is no template, or this transformers cannot read its file"),
        Code("template.conflict", "`chat_template.jinja` and `tokenizer_config.json` disagree"),
        Code("template.doubled-bos", "the prompt starts with two BOS tokens"),
        Code("template.unknown-marker", "a turn marker is not a token of the tokenizer"),
        Code("template.no-stop", "answers end with a token that generation does not stop on"),
        Code("template.runaway", "rendering exceeds its time, memory or output limit"),
    )

    def cells(self, axes: Axes) -> Iterator[Cell]:
        group = axes.group
        base, required = group.base(), group.required()
        messages = "+".join(group.texts("messages")) or None
        combinations = itertools.product(axes.environments, axes.chats(), group.vias())
        for request, (model, template), via in combinations:
            yield Cell(
                self.name,
                request,
                model,
                template,
                via,
                base=base,
                messages=messages,
                conversations=axes.conversations,
                required=required,
            )

    def run(self, cell: Cell, context: Context) -> Outcome:
        """Judge the template. If the user's pins break every model, report that instead."""
        request = cell.environment
        try:
            outcome = verdict.judge(cell, context.workspace(request))
        except (HarnessError, Untested) as stop:
            may_be_pins = not (request.is_stock or isinstance(stop, Killed))
            if not (may_be_pins and self_test(context, request).broken):
                raise
        else:
            if request.is_stock or outcome.status != "fail":
                return outcome
            broken = self_test(context, request).broken
            if not (broken and any(f.error == broken.findings[0].error for f in outcome.findings)):
                return outcome
        return LoadCheck().run(_load_cell(cell), context)

    def fixes(
        self, cell: Cell, outcome: Outcome, context: Context
    ) -> Iterator[tuple[Finding, Fix]]:
        if outcome.findings[0].code not in [code.name for code in self.codes]:
            yield from LoadCheck().fixes(_load_cell(cell), outcome, context)
        elif survey := context.workspace(cell.environment).kept("survey", cell.id):
            yield from fixes.search(survey, outcome)


def _load_cell(cell: Cell) -> Cell:
    """Return a `load` cell, of the same model if that can run, so that both share one finding."""
    model = cell.model
    if model is None or model.is_quantized or model.is_bare_adapter:
        model = PLAIN_MODEL
    return Cell("load", cell.environment, model)
