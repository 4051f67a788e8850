"""Read a server's replies, and compare what two requests led to. Only the standard library is imported."""

from __future__ import annotations

import contextlib
import json
import re
from typing import Any

from ..protocol import Exchange, Json

# A release may fill both.
REASONING_FIELDS = ("reasoning", "reasoning_content")
# Under these, keys are tokens or the request's own words, and no part of a reply's form.
DATA_KEYS = re.compile(r"(?s)(_logprobs\[\]|metadata|parameters|schema|logit_bias)\..*")
# What is new in every request: ids that end in hexadecimal digits, and moments.
RANDOM = re.compile(r"[0-9a-f]{8}[0-9a-f-]*$|(?<=[-_])[0-9a-f]{16,}")


def read_response(status: int, text: str) -> Exchange:
    """Read a reply that is JSON, a stream of JSON events, or anything else."""
    reply: Any = text
    with contextlib.suppress(ValueError, RecursionError):
        events = re.findall(r"(?m)^data: ?(\{.*)", text)
        reply = [json.loads(event) for event in events] if events else json.loads(text)
    parts = [part for part in (reply if isinstance(reply, list) else [reply]) if type(part) is dict]
    said = next((part["error"] for part in parts if part.get("error")), None)
    # Some releases send an error with status 200.
    if said is None and (status >= 300 or any(part.get("object") == "error" for part in parts)):
        said = (parts[0].get("detail") or parts[0] if parts else text) or "no reason"
    said = said.get("message", said) if isinstance(said, dict) else said
    error = None if said is None else " ".join(str(said).split())
    return {"status": status, "reply": reply, "error": error, "engine": [], "logged": None}


def joined_reply(pieces: list[Json]) -> Json:
    """Return the text, the reasoning and the calls of a reply, or of the chunks of a stream."""
    reply: Json = {"content": "", "reasoning": "", "reasoning_field": None, "finish_reason": None}
    calls: dict[int, Json] = {}
    for choice in (choice for piece in pieces for choice in piece.get("choices") or ()):
        message = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
        reply["finish_reason"] = choice.get("finish_reason") or reply["finish_reason"]
        reply["content"] += message.get("content") or ""
        if field := next((name for name in REASONING_FIELDS if message.get(name)), None):
            reply["reasoning"] += message[field]
            reply["reasoning_field"] = field
        for place, piece in enumerate(message.get("tool_calls") or ()):
            empty = {"id": None, "type": "function", "function": {"name": "", "arguments": ""}}
            call = calls.setdefault(piece.get("index", place), empty)
            call["id"] = call["id"] or piece.get("id")
            for key in ("name", "arguments"):
                call["function"][key] += (piece.get("function") or {}).get(key) or ""
    return {**reply, "calls": [calls[index] for index in sorted(calls)]}


def leaves(value: Any, path: str = "") -> Json:
    """Return the plain values within, by paths such as "choices[0].text". Lists of them stay whole."""
    if isinstance(value, dict) and value:
        parts = {f"{path}.{key}".lstrip("."): inner for key, inner in value.items()}
    elif isinstance(value, list) and any(isinstance(inner, (dict, list)) for inner in value):
        parts = {f"{path}[{place}]": inner for place, inner in enumerate(value)}
    else:
        return {path: value}
    return {key: leaf for name, inner in parts.items() for key, leaf in leaves(inner, name).items()}


def without_indexes(path: str) -> str:
    """Return the path that all of a list's items share, such as "choices[].text"."""
    return re.sub(r"\[\d+\]", "[]", path)


def changes(first: Exchange, second: Exchange) -> Json:
    """Return what the first has and the second has not, in the engine or in the reply, by path."""

    def settled(exchange: Exchange) -> Json:
        found = leaves({**exchange, "logged": None})
        return {path: _settled(path, value) for path, value in found.items()}

    ours, theirs = settled(first), settled(second)
    return {p: ours.get(p) for p in {**ours, **theirs} if ours.get(p) != theirs.get(p)}


def _settled(path: str, value: Any) -> Any:
    if isinstance(value, str) and path.endswith("id"):
        return RANDOM.sub("", value)
    is_moment = re.search(r"(created|_at|_time)$", path) and isinstance(value, (int, float))
    return None if is_moment else value


def reply_shape(reply: Any) -> dict[str, set[str]]:
    """Return the JSON types under each path of a reply, with all of a list's items as one."""
    names = {bool: "boolean", str: "text", list: "list", dict: "object", type(None): "null"}
    shape: dict[str, set[str]] = {"": {names.get(type(reply), "number")}}
    for path, value in leaves(reply).items():
        path, within = DATA_KEYS.subn(r"\1", without_indexes(path))
        shape.setdefault(path, set()).add("object" if within else names.get(type(value), "number"))
        for step in re.finditer(r"[.\[]", path):
            shape.setdefault(path[: step.start()], set()).add(
                "list" if step[0] == "[" else "object"
            )
    return shape
