"""Read from a prompt how it tells the model to write a call."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from vllm_compat_worker.protocol import ToolCall
from . import markers
from .turns import PLAIN_CALL

MAX_EXAMPLES = 20
ARGUMENTS = "arguments|parameters|args|params|input"
# The start of an example of a call: as a JSON object that is no tool's schema, as Python, or as tags.
EXAMPLE = re.compile(
    rf'\{{\s*(?:"(?P<first>{ARGUMENTS})":.{{0,99}}?,\s*)?"(?P<name>\w*name|tool|function)":'
    rf'(?(first)|[^,\n]{{0,99}},\s*"(?P<second>{ARGUMENTS})":(?![^}}]{{0,99}}"properties"))'
    r"|(?P<python>(?<![\w.])[\w.]+\(\w+ ?=)"
    r'|(?P<call><(?P<tag>[\w:]+)(?:=| name="))[^"<>]+(?P<body>"?>\s*)'
    r'(?P<key><(?P<inner>[\w:]+)(?:=| name="))[^"<>]+(?P<value>"?>\s*)'
    r"[^<]{0,200}?(?P<end>\s*</(?P=inner)>\s*)"
)
OPENER = re.compile(rf'(?:(?P<marker>{markers.MARKER.pattern})|\w*\[|\{{\s*"\w+":)(\s*)\Z')
OF_CALLS = re.compile(r"call|invoke|func|tool|action|plugin|python", re.IGNORECASE)
FORBIDDEN = re.compile(r"(?i)\b(?:never|incorrect|wrong|(?:not|don't) (?:use|write))\b[^.;\n]*")
# What a prompt may ask of a call without an example: a marker, a word ahead of it, JSON or Python.
DEMAND = re.compile(
    r"(?P<marker><[|｜]?[\w:▁]*(?:calls?|invoke|arg_key)(?:[_▁](?:begin|start))?(?![\w▁])"
    r"|<function=|\[\w*CALLS?\])[|｜]?>?"
    r"|(?i:\b(?:prefix|start|begin|precede) [\w ]{0,40}calls? with (?:the )?(?:\w*word |marker )?)"
    r"[`'\"]?(?P<word>\w{3,})"
    r"|(?P<json>(?i:\b(?:respond|reply|answer) (?:only )?(?:with|in) (?:a )?JSON))"
    r"|(?i:\bpython(?:ic|-style)? (?:list|syntax|(?:function )?calls?)\b)|\[\w+\(\w"
)


@dataclass(frozen=True)
class Form:
    """A way to write calls, as an example in the prompt shows it."""

    example: re.Match[str]
    opening: str
    closing: str

    def write(self, calls: list[ToolCall]) -> str | None:
        """Return the calls in this form, or None for several if the example is no list."""
        if calls[1:] and not self.opening.rstrip().endswith("["):
            return None
        return self.opening + ", ".join(map(self._write_one, calls)) + self.closing

    def _write_one(self, call: ToolCall) -> str:
        parts, name, arguments = self.example, call["name"], call["arguments"]
        if parts["python"]:
            return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
        if parts["name"]:
            fields = {parts["name"]: name, parts["first"] or parts["second"]: arguments}
            return json.dumps(fields, ensure_ascii=False)
        text = parts["call"] + name + parts["body"]
        for key, value in arguments.items():
            value = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            text += parts["key"] + key + parts["value"] + value + parts["end"]
        return f"{text}</{parts['tag']}>"


def other_form(prompt: str, past_call: str) -> Form | None:
    """Return the form that the prompt's examples have, unless the past call has it already.

    A past call may add to an example, which often leaves out the model's special tokens.
    """
    forms = [(form, _signs(str(form.write([PLAIN_CALL])))) for form in _forms(prompt)]
    whole = [(form, own) for form, own in forms if not any(own < other for _, other in forms)]
    return None if not whole or any(own <= _signs(past_call) for _, own in whole) else whole[0][0]


def unmet_demand(prompt: str, call: str) -> str | None:
    """Return the words with which the prompt asks for something that this plain call lacks."""
    for demand in DEMAND.finditer(FORBIDDEN.sub("", prompt)):
        literal = demand["marker"] or demand["word"]
        syntax = r'\{\s*"' if demand["json"] else r"\w\(\w+ ?= ?['\"]"
        if not re.search(re.escape(literal) if literal else syntax, call):
            return demand[0]
    return None


def _forms(prompt: str) -> Iterator[Form]:
    prompt = FORBIDDEN.sub("", prompt)
    for example in itertools.islice(EXAMPLE.finditer(prompt), MAX_EXAMPLES):
        before, opening, closing = prompt[: example.start()][-200:], "", ""
        while found := OPENER.search(before):
            if not (marker := found["marker"]):
                closing += "]" if "[" in found[0] else "}"
            elif markers.CLOSING.search(marker) or not OF_CALLS.search(marker):
                break
            elif end := markers.closing_of(marker, prompt[example.end() :]):
                closing += found[2] + end
            before, opening = before[: found.start()], found[0] + opening
        if opening or not example["python"]:  # Bare Python is as likely a tool's signature.
            yield Form(example, opening, closing)


def _signs(call: str) -> set[str]:
    """Return the call's words and punctuation, whatever their order, spacing and escaping."""
    plain = re.sub(r"= ?'(\w+)'", r'="\1"', call.replace("\\", ""))
    return set(re.findall(r'"\w+"|\w+|\S', plain))
