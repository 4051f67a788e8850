"""One plain conversation for each capability, and the parts that they are made of."""

import json
from typing import Any

from .shapes import Request

Message = dict[str, Any]


def tool(name: str, description: str) -> dict[str, Any]:
    city = {"type": "string", "description": "Name of the city"}
    parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


TOOLS = [tool("get_weather", "Look up the weather"), tool("get_time", "Look up the local time")]


def say(role: str, content: Any, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def round_trip(
    as_text: bool,
    *,
    count: int = 1,
    text: Any = None,
    city: str = "Oslo",
    result: Any = "Sunny",
    ids: bool = True,
) -> list[Message]:
    """Return an assistant turn with `count` calls, and their results."""
    arguments = json.dumps({"city": city}, ensure_ascii=False) if as_text else {"city": city}
    calls, results = [], []
    for number, offered in enumerate(TOOLS[:count]):
        name = offered["function"]["name"]
        # Nine letters and digits, which the strictest templates insist on.
        call_id = f"call0000{number}"
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        calls.append({"id": call_id, **call} if ids else call)
        results.append(say("tool", result, name=name, **({"tool_call_id": call_id} if ids else {})))
    return [say("assistant", text, tool_calls=calls), *results]


def by_capability(via: str) -> dict[str, Request]:
    as_text = via == "vllm"
    ask, answer, again = (
        say("user", "Weather in Oslo?"),
        say("assistant", "It is sunny"),
        say("user", "Thanks"),
    )

    def chat(*messages: Message, **more: Any) -> Request:
        return {"messages": list(messages), **more}

    def with_tools(*messages: Message, count: int = 1, **more: Any) -> Request:
        return chat(ask, *messages, tools=TOOLS[:count], **more)

    call, result = round_trip(as_text)
    return {
        "chat": chat(ask),
        "system": chat(say("system", "Be brief"), ask),
        "multi-turn": chat(ask, answer, again),
        "text-parts": chat(say("user", parts("Weather in Oslo?", "And tomorrow?"))),
        "tools": with_tools(),
        "tool-call": with_tools(call, result),
        "tool-result": with_tools(call, result, answer, again),
        "json-result": with_tools(*round_trip(as_text, result='{"sky": "clear"}')),
        "parallel-calls": with_tools(*round_trip(as_text, count=2), count=2),
        "text-beside-call": with_tools(*round_trip(as_text, text="Let me look")),
        "object-arguments": with_tools(*round_trip(False)),
        "string-arguments": with_tools(*round_trip(True)),
        "no-call-id": with_tools(*round_trip(as_text, ids=False)),
        "empty-tool-calls": chat(ask, {**answer, "tool_calls": []}, again),
        "null-content": chat(ask, say("assistant", None), again),
        "empty-content": chat(say("system", ""), ask, say("assistant", ""), again),
        "reasoning": chat(
            ask, {**answer, "reasoning_content": "Recall it"}, add_generation_prompt=False
        ),
        "non-ascii": chat(say("user", "北京 en été?")),
        "no-generation-prompt": chat(ask, answer, add_generation_prompt=False),
        "tools-in-system": chat(say("system", None, tools=TOOLS[:1]), ask),
    }
