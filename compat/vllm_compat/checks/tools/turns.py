"""The turns that are sent through the server, and the requests that ask for them."""

from dataclasses import dataclass
from typing import Any

from vllm_compat_worker.protocol import Json, ToolCall, Turn

QUESTION = "Plan my day"
ANSWER = "It is sunny all day."
REASONING = "The user wants a plan, so the sky matters."
TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}


def turn_of(*calls: ToolCall, text: str = "", reasoning: str = "") -> Turn:
    return {"reasoning": reasoning, "text": text, "calls": list(calls)}


def call_with(arguments: Json, name: str = "get_weather") -> ToolCall:
    return {"name": name, "arguments": arguments}


PLAIN_CALL = call_with({"city": "Oslo"})


@dataclass(frozen=True)
class Case:
    what: str  # As the object of "For ...".
    turn: Turn
    # True or False to switch thinking on or off. None leaves the template's default.
    thinking: bool | None = None
    tool_choice: Any = None
    # The failure of a plain case is an error.
    is_plain: bool = False
    omits_tools: bool = False


def unusual_calls(closing_marker: str | None) -> list[Case]:
    arguments: dict[str, Json] = {
        "no arguments": {},
        "numbers and a boolean": {"city": "Oslo", "days": 3, "margin": 0.5, "hourly": True},
        "nested arguments": {"place": {"city": "Oslo", "zones": [1, 2]}, "units": ["C", "mm"]},
        "non-ASCII arguments": {"city": "北京, Tromsø ☕"},
        "a string of digits": {"postcode": "1234"},
        "quotes and lines in a string": {"note": 'He said "hi"\nand left'},
    }
    if closing_marker:
        arguments["a string that holds the closing marker"] = {"note": f"a {closing_marker} b"}
    second = call_with({"zone": "CET"}, "get_time")
    named = {"type": "function", "function": {"name": PLAIN_CALL["name"]}}
    return [
        *(
            Case(f"a call with {what}", turn_of(call_with(args)))
            for what, args in arguments.items()
        ),
        Case("two calls in one turn", turn_of(PLAIN_CALL, second)),
        Case("two calls of one function", turn_of(PLAIN_CALL, call_with({"city": "Rome"}))),
        Case("text beside a call", turn_of(PLAIN_CALL, text="Let me look it up.")),
        Case('tool_choice "required"', turn_of(PLAIN_CALL), tool_choice="required"),
        Case("a tool_choice that names the function", turn_of(PLAIN_CALL), tool_choice=named),
        Case('tool_choice "none"', turn_of(text=ANSWER), tool_choice="none"),
    ]


def tools_for(turn: Turn) -> list[Json]:
    """Return the tools that the turn calls. Formats without quotes take types from the schema."""
    arguments = {call["name"]: call["arguments"] for call in turn["calls"] or [PLAIN_CALL]}
    return [
        {
            "type": "function",
            "function": {"name": name, "description": "Look it up", "parameters": _schema(args)},
        }
        for name, args in arguments.items()
    ]


def _schema(value: Any) -> Json:
    schema: Json = {"type": TYPES[type(value)]}
    if isinstance(value, dict):
        fields = {key: {**_schema(item), "description": "A value"} for key, item in value.items()}
        schema.update(properties=fields, required=list(value))
    elif isinstance(value, list):
        schema["items"] = _schema(value[0] if value else "")
    return schema
