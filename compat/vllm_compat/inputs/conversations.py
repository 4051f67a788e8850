"""Read a user's conversations as OpenAI chat requests."""

import json
from pathlib import Path
from typing import Any

from vllm_compat.core.errors import UsageError
from vllm_compat.core.files import MAX_NESTING, is_too_deep, parse_json, read_text

Request = dict[str, Any]
# The parts of a request that reach a template.
REQUEST_KEYS = ("messages", "tools", "add_generation_prompt", "chat_template_kwargs")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function": "tool"}
TURN_KEYS = ("messages", "conversations", "conversation")
ALPACA_KEYS = ("instruction", "input", "output", "history")
MESSAGE_KEYS = ("role", "content", "from", "value", "tool_calls")
# These count in any letter case. Other keys and roles are the template's business.
KEYS = (*REQUEST_KEYS, *TURN_KEYS, *ALPACA_KEYS, *MESSAGE_KEYS, "system")
ROLES = ("system", "developer", "user", "assistant", "tool", "function_call", *SHAREGPT_ROLES)
KEPT_KEYS = ("name", "tool_calls", "tool_call_id", "reasoning", "reasoning_content")
TEXT_KEYS = ("text", "message", "utterance", "parts", "msg")
MAX_CONVERSATIONS = 10_000


class Malformed(Exception):
    pass


def read_conversations(path: Path) -> list[Request]:
    """Read JSON or JSON Lines of OpenAI requests, message lists, or ShareGPT or Alpaca records."""
    requests, records = [], _records(path)
    if len(records) > MAX_CONVERSATIONS:
        raise UsageError(f"{path}: the file holds over {MAX_CONVERSATIONS:,} conversations.")
    for place, record in records:
        try:
            requests.append(_as_request(record))
        except Malformed as error:
            raise UsageError(f"{place}: {error}.") from None
    if not requests:
        raise UsageError(f"{path}: the file holds no conversation.")
    return requests


def _records(path: Path) -> list[tuple[str, Any]]:
    text = read_text(path, "conversation file")
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if len(lines) != 1 and (not lines or _is_json(lines[0][1])):
        records = [(f"{path}:{number}", parse_json(line, path, number)) for number, line in lines]
    else:
        value = parse_json(text, path)
        values = value if isinstance(value, list) else [value]
        records = [(f"{path}: conversation {n}", value) for n, value in enumerate(values, 1)]
    if records and _is_message(records[0][1]):
        return [(str(path), [record for _, record in records])]
    return records


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _is_message(value: Any) -> bool:
    """Return whether this is one message, and not a record with a `role` column beside its turns."""
    if not isinstance(value, dict):
        return False
    keys = {key.strip().lower(): item for key, item in value.items()}
    is_record = any(keys.get(key) for key in (*TURN_KEYS, "instruction", "body"))
    return not is_record and not keys.keys().isdisjoint(("role", "from", "content"))


def _respelt(word: Any, known: tuple[str, ...]) -> Any:
    plain = word.strip().lower() if isinstance(word, str) else None
    return plain if plain in known else word


def _with_known_keys(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    respelt = {_respelt(key, KEYS): inner for key, inner in value.items()}
    if len(respelt) < len(value):
        raise Malformed("has the same key in two spellings")
    return respelt


def _as_request(record: Any) -> Request:
    if is_too_deep(record):
        raise Malformed(f"it is nested more than {MAX_NESTING} levels deep")
    if isinstance(record, list):
        record = {"messages": record}
    if isinstance(record, dict) and isinstance(record.get("body"), dict):  # A batch line.
        record = record["body"]
    record = _with_known_keys(record)
    turns = _turns_of(record)
    request = {key: record[key] for key in REQUEST_KEYS if record.get(key) not in (None, "")}
    request["messages"] = []
    if isinstance(record.get("system"), str) and record["system"]:
        request["messages"].append({"role": "system", "content": record["system"]})
    for number, turn in enumerate(turns, 1):
        try:
            request["messages"].append(_as_message(turn, request["messages"]))
        except Malformed as error:
            raise Malformed(f"message {number} {error}") from None
    if "tools" in request:
        request["tools"] = _as_tools(request["tools"])
    if not isinstance(request.get("chat_template_kwargs", {}), dict):
        raise Malformed("'chat_template_kwargs' must be an object")
    return request


def _turns_of(record: Any) -> list[Any]:
    """Return a record's messages.

    Empty columns are passed over, since a table that joins datasets has null in those of the others.
    """
    columns = record.items() if isinstance(record, dict) else ()
    filled = {key: value for key, value in columns if value not in (None, "", [])}
    given = [
        _parsed(filled[key], f"{key!r} is text, and not JSON") for key in TURN_KEYS if key in filled
    ]
    if not given and "instruction" in filled:
        return _from_alpaca(filled)
    if not (given and isinstance(given[0], list) and given[0]):
        found = f"; it has {', '.join(map(repr, list(filled)[:8]))}" * bool(filled and not given)
        raise Malformed(
            f"expected a list of messages, or an object with one under 'messages'{found}"
        )
    return given[0]


def _from_alpaca(record: dict[str, Any]) -> list[Any]:
    history = record.get("history", [])
    if not isinstance(history, list) or any(type(p) is not list or len(p) != 2 for p in history):
        raise Malformed("an Alpaca record's 'history' must be a list of pairs")
    asked = [record[key] for key in ("instruction", "input") if key in record]
    answers = [record["output"]] if "output" in record else []
    if not all(isinstance(text, str) for text in (*asked, *answers)):
        raise Malformed("an Alpaca record's 'instruction', 'input' and 'output' must be text")
    texts = [*(text for pair in history for text in pair), "\n".join(asked), *answers]
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def _as_message(turn: Any, earlier: list[Any]) -> dict[str, Any]:
    if not isinstance(turn, dict):
        raise Malformed("is not an object")
    turn = _with_known_keys(turn)
    turn.update({key: _respelt(turn[key], ROLES) for key in ("role", "from") if key in turn})
    turn = _in_openai_terms(turn, earlier)
    if not (isinstance(turn.get("role"), str) and turn["role"].strip()):
        raise Malformed("has no 'role'")
    content = turn.get("content")
    if not (content is None or isinstance(content, str | list)):
        raise Malformed("has a 'content' that is not text, a list of parts or null")
    if isinstance(content, list) and not all(isinstance(part, dict | str) for part in content):
        raise Malformed("has a content part that is neither text nor an object")
    calls = turn.get("tool_calls") or []
    if not isinstance(calls, list) or not all(map(_names_a_function, calls)):
        raise Malformed("needs 'tool_calls' as a list of objects, each with a named 'function'")
    if content is None and (stray := next((key for key in TEXT_KEYS if turn.get(key)), None)):
        raise Malformed(f"has its text under {stray!r}, where 'content' or 'value' is expected")
    return dict(turn)


def _in_openai_terms(turn: dict[str, Any], earlier: list[Any]) -> dict[str, Any]:
    """Return the turn with `role` and `content`, which datasets mix with `from` and `value`."""
    if turn.get("role") is not None and "value" not in turn:
        return {key: value for key, value in turn.items() if key != "from"}
    if turn.get("content") and turn.get("value") not in (None, "", turn["content"]):
        raise Malformed("has one text under 'content' and another under 'value'")
    role, text = turn.get("role") or turn.get("from"), turn.get("content")
    text = text or (text if turn.get("value") is None else turn["value"])
    if not isinstance(role, str):
        return turn
    rest = {key: turn[key] for key in (*KEPT_KEYS, *TEXT_KEYS) if turn.get(key)}
    return {**_from_sharegpt(role, text, earlier), **rest}


def _from_sharegpt(role: str, text: Any, earlier: list[Any]) -> dict[str, Any]:
    if role == "function_call":
        calls = _parsed(text, "has a function call that is not JSON")
        tool_calls = []
        for index, call in enumerate(calls if isinstance(calls, list) else [calls]):
            if not isinstance(call, dict):
                raise Malformed("has a function call that is not an object")
            function = {"name": call.get("name"), "arguments": _as_text(call.get("arguments", {}))}
            call_id = f"call{len(earlier):03}{index:02}"
            tool_calls.append({"id": call_id, "type": "function", "function": function})
        return {"role": "assistant", "content": None, "tool_calls": tool_calls}
    message = {"role": SHAREGPT_ROLES.get(role, role), "content": text}
    if message["role"] == "tool" and earlier and earlier[-1].get("tool_calls"):
        message["tool_call_id"] = earlier[-1]["tool_calls"][0].get("id")
    return message


def _as_tools(tools: Any) -> list[Any]:
    tools = _parsed(tools, "'tools' is not JSON")
    if isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools):
        tools = [t if "function" in t else {"type": "function", "function": t} for t in tools]
        if all(map(_names_a_function, tools)):
            return list(tools)
    raise Malformed("'tools' must be a list of functions, each with a 'name'")


def _names_a_function(value: Any) -> bool:
    function = value.get("function") if isinstance(value, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _parsed(value: Any, problem: str) -> Any:
    if isinstance(value, str) and not _is_json(value):
        raise Malformed(problem)
    return json.loads(value) if isinstance(value, str) else value


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
