"""Put a unique mark in each piece of a conversation's text, to find it again in the prompt."""

import json
import re
from dataclasses import dataclass
from typing import Any

from .shapes import Request

DEFINITION, CALL, RESULT = "tool definitions", "tool calls", "tool results"
VENDOR_DEFINITION, REASONING = "tools inside a system message", "the current turn's reasoning"
LATER_CALL = "parallel calls after the first"
TAG = re.compile(r"<[^<>]*>")


@dataclass(frozen=True)
class Piece:
    kind: str
    mark: str
    text: str


class Marked:
    """A copy of a request with marks in it, and the pieces that carry them."""

    def __init__(self, request: Request) -> None:
        self.request: Request = json.loads(json.dumps(request))
        self.pieces: list[Piece] = []
        messages = self.request["messages"]
        last_question = max((i for i, m in enumerate(messages) if m["role"] == "user"), default=-1)
        self._mark_tools(self.request.get("tools"), DEFINITION)
        for index, message in enumerate(messages):
            self._mark_content(message)
            self._mark_tools(message.get("tools"), VENDOR_DEFINITION)
            for number, call in enumerate(message.get("tool_calls") or []):
                self._mark_arguments(call["function"], LATER_CALL if number else CALL)
            # Templates drop earlier turns' reasoning on purpose.
            for key in ("reasoning_content", "reasoning") if index > last_question else ():
                self._mark(message, key, REASONING)

    def _mark(self, holder: Any, key: Any, kind: str) -> None:
        text = holder[key] if isinstance(holder, list) else holder.get(key)
        if not isinstance(text, str):
            return
        # Templates act on tags at either end, and cut off what precedes `</think>`.
        outside_tags = TAG.sub(lambda tag: " " * len(tag[0]), text)
        words = list(re.finditer(r"\w+", outside_tags))
        if words and words[-1].start() > text.rfind("</think>"):
            mark, end = f"zq{len(self.pieces)}qz", words[-1].end()
            holder[key] = text[:end] + mark + text[end:]
            self.pieces.append(Piece(kind, mark, holder[key]))

    def _mark_content(self, message: dict[str, Any]) -> None:
        kind = RESULT if message["role"] == "tool" else f"{message['role']} text"
        kind = "text beside a tool call" if message.get("tool_calls") else kind
        content = message.get("content")
        if not isinstance(content, list):
            self._mark(message, "content", kind)
            return
        for index, part in enumerate(content):
            if isinstance(part, str):
                self._mark(content, index, kind)
            else:
                self._mark(part, "text", kind)

    def _mark_tools(self, tools: Any, kind: str) -> None:
        for tool in tools if isinstance(tools, list) else ():
            function = tool.get("function", tool) if isinstance(tool, dict) else None
            if isinstance(function, dict):
                function["description"] = function.get("description") or "A tool"
                self._mark(function, "description", kind)

    def _mark_arguments(self, function: dict[str, Any], kind: str) -> None:
        given = function.get("arguments")
        try:
            arguments = json.loads(given) if isinstance(given, str) else given
        except (ValueError, RecursionError):
            return
        if not isinstance(arguments, dict):
            return
        words = (k for k, value in arguments.items() if isinstance(value, str) and value.isalnum())
        key = next(words, "note")
        arguments[key] = arguments[key] if key != "note" else "value"
        self._mark(arguments, key, kind)
        function["arguments"] = (
            json.dumps(arguments, ensure_ascii=False) if isinstance(given, str) else arguments
        )
