"""Learn from a template what a model that was trained on it writes."""

import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from vllm_compat.core.crash import Crash
from vllm_compat_worker.protocol import Json, Turn, Written
from . import instructions, markers
from .turns import ANSWER, PLAIN_CALL, QUESTION, REASONING, tools_for, turn_of

SWITCH = re.compile(r"\b(?:\w*think\w*|enable_reason\w*)\b")
AS_SENT = "{% set messages = as_sent %}"
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class Spelling:
    """One of the ways in which templates expect a message."""

    has_parts: bool
    has_text_arguments: bool
    no_text: str | None

    def content(self, text: str) -> object:
        if self.has_parts:
            return [{"type": "text", "text": text}] if text else []
        return text or self.no_text

    def message(self, turn: Turn) -> Json:
        message: Json = {"role": "assistant", "content": self.content(turn["text"])}
        if turn["reasoning"]:
            message.update(dict.fromkeys(REASONING_KEYS, turn["reasoning"]))
        for number, call in enumerate(turn["calls"]):
            text = json.dumps(call["arguments"], ensure_ascii=False)
            function = {**call, "arguments": text} if self.has_text_arguments else call
            # Nine letters and digits, which the strictest templates insist on.
            entry = {"id": f"call0000{number}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return message


SPELLINGS = [Spelling(*way) for way in itertools.product((False, True), (False, True), ("", None))]


class Writer:
    """Renders a turn, and takes what follows the generation prompt."""

    def __init__(self, source: str, render: Callable[[Json, str], str], with_tools: bool) -> None:
        """`render` takes a request and a template, and raises `Crash`."""
        self.source, self.with_tools, self._render = source, with_tools, render
        self.pair = markers.thinking_pair(source)
        self.crash: Crash | None = None  # Of the last rendering.
        self._texts: dict[str, str | Crash] = {}
        self._switch: str | None = None
        # Set where calls are written as the prompt instructs, and past ones are printed otherwise.
        self.form: instructions.Form | None = None
        self._spelling = max(SPELLINGS, key=self._merit)
        names = sorted(set(SWITCH.findall(source)), key=lambda name: ("enable" not in name, name))
        self._switch = next(filter(self._is_switch, names), None)

    @property
    def prompt(self) -> str:
        return self._text(self.request(turn_of(), None)) or ""

    @property
    def plain_call(self) -> str:
        """The text of a plain call, which is empty if the template does not show one."""
        written = self.write(turn_of(PLAIN_CALL, reasoning=REASONING * self.must_think(None)))
        return written["text"] if written else ""

    def request(self, turn: Turn, thinking: bool | None) -> Json:
        request: Json = {"messages": [{"role": "user", "content": QUESTION}]}
        if self.with_tools:
            request["tools"] = tools_for(turn)
        if thinking is not None:
            request["chat_template_kwargs"] = {self._switch: thinking}
        return request

    def prompt_end(self, thinking: bool | None) -> str | None:
        """Return what follows the user's question in the generation prompt."""
        text = self._text(self.request(turn_of(), thinking))
        return text.rpartition(QUESTION)[2] if text and QUESTION in text else None

    @property
    def modes(self) -> list[bool | None]:
        """None, and the settings of the template's thinking switch that give another prompt."""
        modes = (True, False) if self._switch else ()
        return [None, *(mode for mode in modes if not self._is_same_prompt(mode, None))]

    def must_think(self, thinking: bool | None) -> bool:
        return bool(self.pair and markers.last_in(self.prompt_end(thinking) or "") == self.pair[0])

    def may_think(self, thinking: bool | None) -> bool:
        if self._switch and self._is_same_prompt(thinking, False):
            return False
        return self.write(turn_of(text=ANSWER, reasoning=REASONING), thinking) is not None

    def write(self, turn: Turn, thinking: bool | None = None) -> Written | None:
        """Return the turn as the model writes it, or None if the template does not show it all."""
        text, thought = self._continuation(turn, thinking), turn["reasoning"]
        if thought and thought not in (text or ""):
            text = self._with_added_thinking(turn, thinking)
        if text is None or not _shows(text, turn):
            return None
        end = rf"{re.escape(thought)}\s*(?:{markers.MARKER.pattern})?" if thought else "(?!)"
        end += f"|{re.escape(self.pair[1])}" if self.pair else ""
        block = re.match(rf"(?s).*?(?:{end})\s*", text)
        return {"text": text, "thinking": block[0] if block else "", "turn": turn}

    def _with_added_thinking(self, turn: Turn, thinking: bool | None) -> str | None:
        """Write the reasoning between the template's markers, ahead of the rest of the turn.

        Many templates name those markers only to open the thinking, or to cut it from the history.
        """
        if self.pair is None or self.pair[1] in (self.prompt_end(thinking) or ""):
            return None
        opening, closing = self.pair
        if (rest := self._continuation({**turn, "reasoning": ""}, thinking)) is None:
            return None
        start = "" if self.must_think(thinking) else f"{opening}\n"
        return f"{start}{turn['reasoning']}\n{closing}\n\n{rest.rpartition(closing)[2].lstrip()}"

    def _continuation(self, turn: Turn, thinking: bool | None) -> str | None:
        request = self.request(turn, thinking)
        if self.form and turn["calls"]:
            if turn["text"] or not (calls := self.form.write(turn["calls"])):
                return None
            turn = {**turn, "text": calls, "calls": []}
        prompt, whole = self.prompt_end(thinking), self._text(request, turn)
        if prompt is None or QUESTION not in (whole or ""):
            return None
        # Some templates add a generation prompt whether or not it is asked for.
        whole = str(whole).rpartition(QUESTION)[2].removesuffix(prompt)
        shared = markers.shared_start(prompt, whole)
        unseen, text = prompt[shared:], whole[shared:]
        # The prompt may open thinking, or close it, where the history has no trace of either.
        last = markers.last_in(unseen) or ""
        is_closed = bool(markers.CLOSING.search(last)) and not turn["reasoning"]
        if unseen.strip() and not (is_closed or self.must_think(thinking)):
            return None
        text = text.lstrip() if unseen else text
        return text.rstrip() if markers.last_in(text) else text

    def _text(self, request: Json, turn: Turn | None = None) -> str | None:
        question = {"role": "user", "content": self._spelling.content(QUESTION)}
        messages = [question, self._spelling.message(turn)] if turn else [question]
        request = {**request, "messages": messages, "add_generation_prompt": turn is None}
        # Newer transformers drop a null content, by which some templates know a call.
        given = request.get("chat_template_kwargs", {})
        request["chat_template_kwargs"] = {**given, "as_sent": messages}
        if (key := json.dumps(request)) not in self._texts:
            try:
                self._texts[key] = self._render(request, AS_SENT + self.source)
            except Crash as crash:
                if crash.ending:
                    raise
                self._texts[key] = crash
        text = self._texts[key]
        self.crash = text if isinstance(text, Crash) else None
        return None if isinstance(text, Crash) else text

    def _merit(self, spelling: Spelling) -> tuple[bool, ...]:
        self._spelling = spelling
        answer = self.write(turn_of(text=ANSWER))
        call = self.write(turn_of(PLAIN_CALL)) if self.with_tools else None
        text, arguments = call["text"] if call else "", PLAIN_CALL["arguments"]
        manglings = (repr(arguments), json.dumps(json.dumps(arguments)))
        return bool(answer), bool(call), not any(sign in text for sign in manglings)

    def _is_switch(self, name: str) -> bool:
        request = self.request(turn_of(), None)
        on, off = (
            self._text({**request, "chat_template_kwargs": {name: v}}) for v in (True, False)
        )
        return None not in (on, off) and on != off

    def _is_same_prompt(self, first: bool | None, second: bool | None) -> bool:
        return len({self._text(self.request(turn_of(), mode)) for mode in (first, second)}) == 1


def _shows(text: str, turn: Turn) -> bool:
    words = [turn["reasoning"], turn["text"]]
    words += [word for call in turn["calls"] for word in (call["name"], *call["arguments"])]
    return all(text.count(word) >= words.count(word) for word in words if word)
