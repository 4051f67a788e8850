"""Compare a reply with the turn that the model wrote. Only the standard library is imported."""

from __future__ import annotations

import json
from typing import Any

from ..protocol import Json, Reply, ToolCall, Written


def reply_differences(request: Json, written: Written, reply: Reply) -> dict[str, str]:
    """Return what is wrong with the reply, by aspect."""
    if reply["error"]:
        return {"error": f"the request fails ({reply['error']})"}
    calls = _call_differences(request, written["turn"]["calls"], reply)
    # A call that was not understood is in the text, which is no further fault.
    return {**calls, **_text_differences(written, reply, is_call_read=not calls)}


def _call_differences(request: Json, sent: list[ToolCall], reply: Reply) -> dict[str, str]:
    got = reply["calls"]
    if sent and not got:
        if sent[0]["name"] in reply["reasoning"]:
            return {"swallowed-call": "the call comes back as reasoning"}
        is_text = sent[0]["name"] in reply["content"]
        return {"no-call": "the call comes back as plain text" if is_text else "the call vanishes"}
    if len(got) != len(sent):
        aspect = "no-call" if len(got) < len(sent) else "extra-call"
        return {aspect: f"the reply has {len(got)} calls in place of {len(sent)}"}
    names = [call["function"]["name"] for call in got]
    if names != (wanted := [call["name"] for call in sent]):
        return {"names": f"the names are {names} in place of {wanted}"}
    for call, meant in zip(got, sent):
        text = call["function"]["arguments"]
        if not _is_json_of(text, meant["arguments"]):
            original = json.dumps(meant["arguments"], ensure_ascii=False)
            return {"arguments": f"the arguments are {text!r} in place of {original!r}"}
    ids = [call["id"] for call in got]
    if not all(ids) or len(set(ids)) < len(ids):
        return {"ids": "the calls share an id" if all(ids) else "a call has no id"}
    endings = ["tool_calls" if sent else "stop"]
    # The API ends a call that the request named with either.
    endings += ["stop"] if isinstance(request.get("tool_choice"), dict) else []
    if (ending := reply["finish_reason"]) not in endings:
        return {"finish-reason": f"finish_reason is {ending!r} in place of {endings[0]!r}"}
    return {}


def _is_json_of(text: str, arguments: Json) -> bool:
    try:
        return bool(_typed(json.loads(text)) == _typed(arguments))
    except ValueError:
        return False


def _typed(value: Any) -> Any:
    """Return a copy in which true does not equal 1, as in JSON."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    return isinstance(value, bool), value


def _text_differences(written: Written, reply: Reply, is_call_read: bool) -> dict[str, str]:
    text, thought = written["turn"]["text"], written["turn"]["reasoning"]
    content, reasoning = reply["content"], reply["reasoning"]
    if thought and thought in content:
        return {"leaked-reasoning": "the reasoning comes back in `content`, ahead of the answer"}
    if text and text in reasoning:
        field = reply["reasoning_field"]
        return {"swallowed-text": f"the answer comes back in `{field}`, as if it were reasoning"}
    if not is_call_read:
        return {}
    if text not in content:
        return {"text": f"the text is {content!r} in place of {text!r}"}
    if thought not in reasoning:
        how = f"is {reasoning!r} in place of {thought!r}" if reasoning.strip() else "vanishes"
        return {"reasoning": f"the reasoning {how}"}
    if stray := content.replace(text, "", 1).strip():
        is_thinking = all(word in written["thinking"] for word in stray.split())
        return {"thinking-markup" if is_thinking else "markup": f"`content` also holds {stray!r}"}
    if stray := reasoning.replace(thought, "", 1).strip():
        return {"thinking-markup": f"the reasoning also holds {stray!r}"}
    return {}


def next_turn_request(request: Json, reply: Reply) -> Json:
    """Return what an agent sends once it has run the calls."""
    calls = reply["calls"]
    message = {"role": "assistant", "content": reply["content"] or None, "tool_calls": calls}
    if field := reply["reasoning_field"]:
        message[field] = reply["reasoning"]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Done"} for call in calls]
    return {**request, "messages": [*request["messages"], message, *results]}
