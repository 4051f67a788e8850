"""Try one template on every conversation, and weigh each fault as a user would."""

import contextlib
import difflib
import json
from dataclasses import dataclass

from vllm_compat.checks.generation import draw
from vllm_compat.core.crash import Crash
from vllm_compat.core.results import SEVERITIES
from vllm_compat.inputs.templates import choose_variant
from vllm_compat.matrix.cells import Cell
from . import marks, shapes
from .examples import by_capability
from .faults import Fault, find_faults
from .lines import line_that_prints
from .renderer import Renderer
from .shapes import Request


@dataclass
class Witness:
    """The conversation on which a fault matters most, and why it matters."""

    fault: Fault
    request: Request
    severity: str
    why: str = ""


class Survey:
    def __init__(
        self, cell: Cell, renderer: Renderer, variants: dict[str, str], is_own: bool
    ) -> None:
        """`is_own` leaves the choice of template to the tokenizer and the release."""
        self.cell, self.renderer, self.variants, self.is_own = cell, renderer, variants, is_own
        self.source = "\n".join(variants.values())
        self.claims_tools, self.lists_tools = (
            shapes.claims_tools(self.source),
            shapes.lists_tools(self.source),
        )
        self.witnesses: dict[Fault, Witness] = {}
        self.capabilities: dict[str, str] = {}
        self.tried = 0
        self.reported: dict[str, Fault] = {}  # By the id of its finding.

    def template_for(self, request: Request) -> str | None:
        return None if self.is_own else choose_variant(self.variants, request)

    def prompt(self, request: Request) -> str:
        return str(self.renderer.render(request, self.template_for(request))["text"])

    def faults(self, request: Request) -> list[Fault]:
        faults = find_faults(request, self.prompt)
        # A template that knows nothing of reasoning is right to leave it out.
        return [f for f in faults if f.piece != marks.REASONING or "reasoning" in self.source]

    def run(self) -> None:
        via = self.renderer.via
        for request in self.cell.conversations:
            self._try(request, "your conversation needs it")
        for capability, request in by_capability(via).items():
            faults = self._try(
                request, f"{capability} is required" if capability in self.cell.required else None
            )
            self.capabilities[capability] = (
                faults[0].code.removeprefix("template.") if faults else "ok"
            )
        for request in draw("template.strategies", via):
            self._try(request, None)
        if self.witnesses and "ok" not in self.capabilities.values():
            first = next(iter(self.witnesses.values()))
            first.severity, first.why = "error", first.why or "no conversation comes through"

    def _try(self, request: Request, need: str | None) -> list[Fault]:
        if runaway := [fault for fault in self.witnesses if fault.code == "template.runaway"]:
            return runaway
        self.tried += 1
        faults = self.faults(request)
        for fault in faults:
            known = self.witnesses.get(fault)
            if known and known.severity == "error":
                continue
            why = need or ("the base handles it" if self.base_handles(request, fault) else "")
            witness = Witness(
                fault, request, "error" if why else self._severity(fault, request), why
            )
            if not known or SEVERITIES.index(witness.severity) < SEVERITIES.index(known.severity):
                self.witnesses[fault] = witness
        return faults

    def _severity(self, fault: Fault, request: Request) -> str:
        if fault.code == "template.runaway":
            return "error"
        via, features = self.renderer.via, shapes.features(request)
        if not shapes.is_ordinary(request, via):
            # What any template would do with such a request belongs in the capability table.
            is_universal = (fault.crash and not fault.line) or fault.piece in (
                marks.VENDOR_DEFINITION,
                marks.REASONING,
            )
            return "note" if is_universal else "warning"
        unclaimed = bool(features & shapes.TOOL_USE) and not self.claims_tools
        unlisted = fault.piece == marks.DEFINITION and not self.lists_tools
        # A client that renders by itself, and has shown what it sends, never meets other shapes.
        unsent = via == "transformers" and bool(self.cell.conversations)
        return (
            "warning"
            if fault.code == "template.refused" or unclaimed or unlisted or unsent
            else "error"
        )

    def _base_prompt(self, request: Request) -> str:
        assert self.cell.base is not None
        return str(self.renderer.render(request, self.cell.base.text_for(request))["text"])

    def base_handles(self, request: Request, fault: Fault) -> bool:
        if self.cell.base is None:
            return False
        theirs = find_faults(request, self._base_prompt)
        if fault.crash:
            return not theirs
        return not any(other.crash or other.piece == fault.piece for other in theirs)

    def diff_from_base(self, request: Request) -> str | None:
        prompts = []
        for render in (self._base_prompt, self.prompt):
            try:
                prompts.append(render(request).splitlines())
            except Crash as crash:
                prompts.append([f"({crash})"])
        return (
            "\n".join(
                difflib.unified_diff(prompts[0], prompts[1], "base", "this", lineterm="", n=1)
            )
            or None
        )

    def line_of(self, fault: Fault) -> int | None:
        """Lost text has no line, since nothing prints it."""
        template = choose_variant(self.variants, fault.shown_by)
        if fault.code != "template.garbled" or template is None:
            return fault.line

        def render(text: str) -> str:
            return str(self.renderer.render(fault.shown_by, text)["text"])

        return line_that_prints(fault.sign if fault.piece else "None", template, render)

    def is_vllms_doing(self, fault: Fault, request: Request) -> bool:
        """Whether the template is fine when transformers is handed the same conversation."""
        if self.renderer.via != "vllm" or fault.code == "template.garbled":
            return False
        if fault.crash:
            return fault.line is None

        def directly(request: Request) -> str:
            return str(
                self.renderer.render(request, self.template_for(request), "transformers")["text"]
            )

        theirs = find_faults(_with_parsed_arguments(request), directly)
        return not any(other.crash or other.piece == fault.piece for other in theirs)


def _with_parsed_arguments(request: Request) -> Request:
    copy: Request = json.loads(json.dumps(request))
    for message in copy["messages"]:
        for call in message.get("tool_calls") or []:
            with contextlib.suppress(ValueError, TypeError, KeyError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return copy
