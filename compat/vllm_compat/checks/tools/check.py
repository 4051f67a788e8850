"""What a model writes comes back out of the server as calls, reasoning and text."""

import itertools
from collections.abc import Iterator

from vllm_compat.checks import blame
from vllm_compat.checks.base import Check, Code
from vllm_compat.checks.context import Context
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Unsupported, Untested
from vllm_compat.core.results import Outcome
from vllm_compat.inputs.parsers import NONE
from vllm_compat.matrix.axes import Axes
from vllm_compat.matrix.cells import Cell, Needs
from .verdict import Judgement


class ToolsCheck(Check):
    name = "tools"
    needs = Needs.ENVIRONMENT
    codes = (
        Code("tools.lost", "a tool call comes back as text or as reasoning, or not at all"),
        Code(
            "tools.garbled", "a call's name, arguments or id, the text, or `finish_reason` is wrong"
        ),
        Code("tools.crash", "with these parsers the server does not start, or a request fails"),
        Code("tools.stream-differs", "the reply is right when whole, and wrong when streamed"),
        Code("reasoning.lost", "the reasoning does not come back, or is changed"),
        Code("reasoning.leaked", "reasoning and answer are not kept apart"),
    )

    def cells(self, axes: Axes) -> Iterator[Cell]:
        tools: list[str | None] = [*axes.tool_parsers] or [None]
        thinkers: list[str | None] = [*axes.reasoning_parsers] or [None]
        combinations = itertools.product(axes.environments, axes.chats(), tools, thinkers)
        for request, (model, template), tool, reasoning in combinations:
            if tool not in (None, NONE) or reasoning:
                yield Cell(
                    self.name,
                    request,
                    model,
                    template,
                    tool_parser=tool,
                    reasoning_parser=reasoning,
                )

    def run(self, cell: Cell, context: Context) -> Outcome:
        try:
            return Judgement(cell, context.workspace(cell.environment)).run()
        except (Unsupported, Untested) as stop:  # As an outcome it is kept for the next run.
            return Outcome.of(stop)
        except Crash as crash:  # No parser has a part in it, and it may not happen again.
            blame.rule_out_own_trouble(crash)
            raise Untested(
                f"The template, its tokenizer or the server without parsers did not finish ({crash})."
            ) from None
