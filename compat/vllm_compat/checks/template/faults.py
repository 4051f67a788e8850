"""Find what went wrong between a conversation and its prompt."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from vllm_compat.checks.fault import Fault
from vllm_compat.core.crash import Crash
from .marks import CALL, LATER_CALL, RESULT, Marked, Piece
from .shapes import Request

Render = Callable[[Request], str]
JINJA_SOURCES = ("<template>", "<unknown>")
RUNAWAY = "template.runaway"


@dataclass(frozen=True)
class Rendering:
    """The evidence of a fault in a template."""

    request: Request
    # The kind of text, the token or the error. It is part of the finding's id, so none is renamed.
    label: str = ""
    # The text whose absence from the prompt (if lost) or presence in it (if garbled) shows the fault.
    sign: str = ""
    line: int | None = None


TemplateFault = Fault[Rendering]


def fault_of(
    code: str, shown: Rendering, piece: str | None = None, crash: Crash | None = None
) -> TemplateFault:
    """Make a fault that is equal to any other with its label and line, whichever the request."""
    return Fault(code, (shown.label, shown.line), name=piece, crash=crash, evidence=shown)


def find_faults(
    request: Request, render: Render, skipped: Callable[[Crash], None] = lambda crash: None
) -> list[TemplateFault]:
    """Return the faults in the prompt that `render` makes of `request`.

    Most are found by rendering a changed copy. The changes are ours, so a crash on a copy is no
    fault of the template, and is passed to `skipped`.
    """
    try:
        prompt = render(request)
    except Crash as crash:
        return [_from_crash(crash, request)]
    faults: list[TemplateFault] = []
    for search in (_literal_none(request, prompt, render), _lost_or_garbled(request, render)):
        try:
            faults += search
        except Crash as crash:
            skipped(crash)
    return list(dict.fromkeys(faults))


def is_runaway(crash: Crash) -> bool:
    """Return whether rendering did not end, or outgrew a limit."""
    return bool(crash.ending) or crash.type in ("MemoryError", "RecursionError", "OverflowError")


def _lost_or_garbled(request: Request, render: Render) -> Iterator[TemplateFault]:
    marked = Marked(request)
    prompt = render(marked.request)
    lost = [piece for piece in marked.pieces if piece.mark not in prompt.lower()]
    for piece in marked.pieces:
        kind = CALL if piece.kind == LATER_CALL else piece.kind
        if piece in lost:
            kind = kind if any(other.kind == CALL for other in lost) else piece.kind
            yield fault_of("template.lost", Rendering(marked.request, kind, piece.mark), kind)
        for how, sign in _garblings(piece):
            if sign in prompt:
                shown = Rendering(marked.request, f"{kind} {how}", sign)
                yield fault_of("template.garbled", shown, kind)
                break


def _from_crash(crash: Crash, request: Request) -> TemplateFault:
    if is_runaway(crash):
        return fault_of(RUNAWAY, Rendering(request, crash.type), crash=crash)
    in_template = [frame for frame in crash.frames if frame.file in JINJA_SOURCES]
    label, line = crash.summary, in_template[-1].line if in_template else None
    # `raise_exception` raises the base class; Jinja's other errors are subclasses.
    is_refused = crash.type == "jinja2.exceptions.TemplateError"
    if crash.type.startswith("jinja2") and crash.line:
        line = crash.line  # The template does not compile.
    elif line is None:
        is_refused |= crash.is_refusal or crash.type.endswith("ValidationError")
        label = re.sub(r"\d+ validation errors?", "validation errors", label)
    code = "template.refused" if is_refused else "template.crash"
    return fault_of(code, Rendering(request, label, line=line), crash=crash)


def _garblings(piece: Piece) -> Iterator[tuple[str, str]]:
    """Yield each way in which the piece could be mangled, with the text that would show it."""
    quoted, escaped = json.dumps(piece.text, ensure_ascii=False), json.dumps(piece.text)
    yield "as a Python repr", f"': {piece.text!r}"
    if piece.kind in (CALL, LATER_CALL):
        for once in (quoted, escaped):
            yield "as JSON encoded twice", json.dumps(once, ensure_ascii=False)[1:-1]
    elif piece.kind == RESULT and '"' in piece.text:
        yield "quoted and escaped", quoted
    elif piece.kind.endswith(" text"):
        yield "as the JSON of content parts", f'"type": "text", "text": {quoted}'
    if escaped != quoted:
        yield "with non-ASCII characters escaped", escaped[1:-1]


def _literal_none(request: Request, prompt: str, render: Render) -> Iterator[TemplateFault]:
    """Yield a fault if a null content is printed as "None", where an empty one is not."""
    messages = request["messages"]
    if "None" not in prompt or all(message.get("content") is not None for message in messages):
        return
    filled = [{**m, "content": "" if m.get("content") is None else m["content"]} for m in messages]
    without = render({**request, "messages": filled})
    signs = [sign for sign in re.findall(r"(?s).{0,12}None", prompt) if sign not in without]
    if signs and prompt.count("None") > without.count("None"):
        shown = Rendering(request, "null content as the word None", signs[0])
        yield fault_of("template.garbled", shown)
