"""Try one template on every conversation, and weigh each fault as a user would."""

import contextlib
import difflib
import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from vllm_compat.checks.generation import draw
from vllm_compat.core.crash import Crash
from vllm_compat.core.results import SEVERITIES
from vllm_compat.inputs.templates import choose_variant
from vllm_compat.matrix.cells import Cell
from . import marks, shapes
from .examples import by_capability
from .faults import RUNAWAY, TemplateFault, find_faults
from .renderer import Renderer
from .shapes import Request

CODE = r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^"'])*?"""
# Comments and statements are matched only so that braces inside them are passed over.
TAG = re.compile(rf"\{{#.*?#\}}|\{{%{CODE}%\}}|(?P<prints>\{{\{{-?){CODE}\}}\}}", re.DOTALL)
LABEL = re.compile(r"zl(\d+)lz")


@dataclass
class Witness:
    """The conversation on which a fault matters most, and why it matters."""

    fault: TemplateFault
    request: Request
    severity: str
    why: str = ""


class Survey:
    """The conversations on which one template was tried, and the faults that they showed."""

    def __init__(
        self, cell: Cell, renderer: Renderer, variants: dict[str, str], is_bundled: bool
    ) -> None:
        """With `is_bundled`, the template comes with the tokenizer, or else with the release."""
        self.cell, self.renderer = cell, renderer
        self.variants, self.is_bundled = variants, is_bundled
        self.source = "\n".join(variants.values())
        self.claims_tools = shapes.claims_tools(self.source)
        self.lists_tools = shapes.lists_tools(self.source)
        self.witnesses: dict[TemplateFault, Witness] = {}
        self.capabilities: dict[str, str] = {}
        self.tried = 0
        # The crashes that kept a prompt from being searched for lost or garbled text.
        self.skipped: list[Crash] = []
        self.reported: dict[str, TemplateFault] = {}  # By the id of its finding.

    def template_for(self, request: Request) -> str | None:
        return None if self.is_bundled else choose_variant(self.variants, request)

    def prompt(self, request: Request, via: str = "") -> str:
        return self.renderer.render(request, self.template_for(request), via)["text"]

    def faults(
        self, request: Request, skipped: Callable[[Crash], None] = lambda crash: None
    ) -> list[TemplateFault]:
        faults = find_faults(request, self.prompt, skipped)
        # A template that knows nothing of reasoning is right to leave it out.
        return [f for f in faults if f.name != marks.REASONING or "reasoning" in self.source]

    @property
    def runaways(self) -> list[TemplateFault]:
        return [fault for fault in self.witnesses if fault.code == RUNAWAY]

    def run(self) -> None:
        via = self.renderer.via
        for request in self.cell.conversations:
            self._try(request, "your conversation needs it")
        for capability, request in by_capability(via).items():
            is_required = capability in self.cell.required
            faults = self._try(request, f"{capability} is required" if is_required else None)
            if faults is not None:
                state = faults[0].code.removeprefix("template.") if faults else "ok"
                self.capabilities[capability] = state
        for request in draw("template.strategies", via):
            self._try(request, None)
        is_cut_short = self.renderer.ended_by and not self.runaways
        if self.witnesses and "ok" not in self.capabilities.values() and not is_cut_short:
            first = next(iter(self.witnesses.values()))
            first.severity, first.why = "error", first.why or "no conversation comes through"

    def _try(self, request: Request, need: str | None) -> list[TemplateFault] | None:
        """Record the request's faults and return them, or None if nothing can be rendered any more.

        `need` says why any fault in this request is an error.
        """
        if self.runaways or self.renderer.ended_by:
            return self.runaways or None
        self.tried += 1
        faults = self.faults(request, self.skipped.append)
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

    def _severity(self, fault: TemplateFault, request: Request) -> str:
        if fault.code == RUNAWAY:
            return "error"
        via, features = self.renderer.via, shapes.features(request)
        if not shapes.is_ordinary(request, via):
            # What any template would do with such a request belongs in the capability table.
            is_optional = fault.name in (marks.VENDOR_DEFINITION, marks.REASONING)
            is_universal = is_optional or (fault.crash and not fault.evidence.line)
            return "note" if is_universal else "warning"
        unclaimed = bool(features & shapes.TOOL_USE) and not self.claims_tools
        unlisted = fault.name == marks.DEFINITION and not self.lists_tools
        # A client that renders by itself, and has shown what it sends, never meets other shapes.
        unsent = via == "transformers" and bool(self.cell.conversations)
        is_excused = fault.code == "template.refused" or unclaimed or unlisted or unsent
        return "warning" if is_excused else "error"

    def _base_prompt(self, request: Request) -> str:
        assert self.cell.base is not None
        return self.renderer.render(request, self.cell.base.text_for(request))["text"]

    def base_handles(self, request: Request, fault: TemplateFault) -> bool:
        if self.cell.base is None:
            return False
        theirs = find_faults(request, self._base_prompt)
        if fault.crash:
            return not theirs
        return not any(other.crash or other.name == fault.name for other in theirs)

    def diff_from_base(self, request: Request) -> str | None:
        prompts = []
        for render in (self._base_prompt, self.prompt):
            try:
                prompts.append(render(request).splitlines())
            except Crash as crash:
                prompts.append([f"({crash})"])
        lines = difflib.unified_diff(prompts[0], prompts[1], "base", "this", lineterm="", n=1)
        return "\n".join(lines) or None

    def line_of(self, fault: TemplateFault) -> int | None:
        """Return the template's line that crashes or garbles. No line prints a text that is lost."""
        shown = fault.evidence
        template = choose_variant(self.variants, shown.request)
        if fault.code != "template.garbled" or template is None:
            return shown.line

        def render(text: str) -> str:
            return self.renderer.render(shown.request, text)["text"]

        return line_that_prints(shown.sign if fault.name else "None", template, render)

    def is_vllms_doing(self, fault: TemplateFault, request: Request) -> bool:
        """Return whether the template is fine when transformers is handed the same conversation."""
        if self.renderer.via != "vllm" or fault.code == "template.garbled":
            return False
        if fault.crash:
            return fault.evidence.line is None
        parsed = _with_parsed_arguments(request)
        theirs = find_faults(parsed, functools.partial(self.prompt, via="transformers"))
        return not any(other.crash or other.name == fault.name for other in theirs)


def line_that_prints(text: str, template: str, render: Callable[[str], str]) -> int | None:
    """Find the line that prints `text`, by rendering with each `{{ }}` preceded by its number."""

    def labelled(tag: re.Match[str]) -> str:
        line = template.count("\n", 0, tag.start()) + 1
        return f"{tag['prints']} 'zl{line}lz' }}}}{tag[0]}" if tag["prints"] else tag[0]

    try:
        before, found, _ = render(TAG.sub(labelled, template)).partition(text)
    except Crash:
        return None
    labels = LABEL.findall(before)
    return int(labels[-1]) if found and labels else None


def _with_parsed_arguments(request: Request) -> Request:
    copy: Request = json.loads(json.dumps(request))
    for message in copy["messages"]:
        for call in message.get("tool_calls") or []:
            with contextlib.suppress(ValueError, TypeError, KeyError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return copy
