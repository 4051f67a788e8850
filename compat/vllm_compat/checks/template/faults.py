"""Tell what went wrong between a conversation and its prompt."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from vllm_compat.core.crash import Crash
from .marks import CALL, LATER_CALL, RESULT, Marked, Piece
from .shapes import Request

Render = Callable[[Request], str]
JINJA_SOURCES = ("<template>", "<unknown>")


@dataclass(frozen=True)
class Fault:
    """Faults with one cause compare equal, whichever conversation showed them."""

    code: str
    what: str
    line: int | None = None
    crash: Crash | None = field(default=None, compare=False)
    # The request to send, and the text whose absence (if lost) or presence (if garbled) shows it.
    shown_by: Request = field(default_factory=dict, compare=False)
    sign: str = field(default="", compare=False)
    piece: str | None = None


def find_faults(request: Request, render: Render) -> list[Fault]:
    try:
        prompt = render(request)
    except Crash as crash:
        return [_from_crash(crash, request)]
    faults = list(_literal_none(request, prompt, render))
    marked = Marked(request)
    try:
        prompt = render(marked.request)
    except Crash:  # The marks are ours, so this is not the template's fault.
        return faults
    lost = [piece for piece in marked.pieces if piece.mark not in prompt.lower()]
    for piece in marked.pieces:
        kind = CALL if piece.kind == LATER_CALL else piece.kind
        if piece in lost:
            kind = kind if any(other.kind == CALL for other in lost) else piece.kind
            faults.append(
                Fault("template.lost", kind, None, None, marked.request, piece.mark, kind)
            )
        for how, sign in _garblings(piece):
            if sign in prompt:
                faults.append(
                    Fault(
                        "template.garbled", f"{kind} {how}", None, None, marked.request, sign, kind
                    )
                )
                break
    return list(dict.fromkeys(faults))


def _from_crash(crash: Crash, request: Request) -> Fault:
    in_template = [frame for frame in crash.frames if frame.file in JINJA_SOURCES]
    line = in_template[-1].line if in_template else None
    if crash.ending or crash.type in ("MemoryError", "RecursionError", "OverflowError"):
        return Fault("template.runaway", crash.type, None, crash, request)
    if crash.type.startswith("jinja2") and crash.line:
        return Fault("template.crash", crash.summary, crash.line, crash, request)
    # `raise_exception` raises the base class; Jinja's own errors are subclasses.
    refused = crash.type == "jinja2.exceptions.TemplateError"
    refused |= line is None and (crash.is_refusal or crash.type.endswith("ValidationError"))
    what = (
        crash.summary
        if line
        else re.sub(r"\d+ validation errors?", "validation errors", crash.summary)
    )
    return Fault("template.refused" if refused else "template.crash", what, line, crash, request)


def _garblings(piece: Piece) -> Iterator[tuple[str, str]]:
    """Ways in which the piece could be mangled, each with the text that would give it away."""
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


def _literal_none(request: Request, prompt: str, render: Render) -> Iterator[Fault]:
    messages = request["messages"]
    if "None" not in prompt or all(message.get("content") is not None for message in messages):
        return
    filled = [{**m, "content": "" if m.get("content") is None else m["content"]} for m in messages]
    try:
        without = render({**request, "messages": filled})
    except Crash:
        return
    for found in (
        re.finditer(r"(?s).{0,12}None", prompt)
        if prompt.count("None") > without.count("None")
        else ()
    ):
        if found[0] not in without:
            yield Fault(
                "template.garbled", "null content as the word None", None, None, request, found[0]
            )
            return
