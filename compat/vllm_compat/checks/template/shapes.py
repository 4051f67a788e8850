"""Name what is special about a conversation, and what a template claims to handle."""

import json
import re
from typing import Any

Request = dict[str, Any]
TOOL_USE = frozenset({"tools", "tool-call", "tool-result"})
ORDINARY = frozenset({"system", "multi-turn", "text-parts", *TOOL_USE})
# OpenAI's protocol sends arguments as text; transformers documents them as an object.
USUAL_ARGUMENTS = {"vllm": "string-arguments", "transformers": "object-arguments"}
# One letter a message: system, user, assistant, call, tool result.
REGULAR_ORDER = re.compile(r"s?u(?:ct+)*(?:au(?:ct+)*)*[ac]?")


def is_ordinary(request: Request, via: str) -> bool:
    return features(request) <= ORDINARY | {USUAL_ARGUMENTS[via]}


def features(request: Request) -> set[str]:
    messages = request["messages"]
    order = "".join("c" if m.get("tool_calls") else m["role"][:1] for m in messages)
    prompts = request.get("add_generation_prompt", True)
    results_needed = "".join(
        "c" + "t" * len(m["tool_calls"]) for m in messages if m.get("tool_calls")
    )
    is_answered = re.sub("[^ct]", "", order) == results_needed or order.endswith("c")
    present = {
        "system": "s" in order,
        "multi-turn": order.count("u") > 1,
        "tools": bool(request.get("tools")),
        "tool-result": "t" in order,
        "non-ascii": not json.dumps(request, ensure_ascii=False).isascii(),
        "no-generation-prompt": not prompts,
        "irregular": not (REGULAR_ORDER.fullmatch(order) and is_answered)
        or (prompts and order[-1:] in "ac"),
        "call-without-tools": "c" in order and not request.get("tools"),
    }
    return {name for name, is_there in present.items() if is_there}.union(
        *map(_of_message, messages)
    )


def _of_message(message: dict[str, Any]) -> set[str]:
    content, calls = message.get("content"), message.get("tool_calls") or []
    arguments = [call["function"].get("arguments") for call in calls]
    present = {
        "text-parts": isinstance(content, list),
        "several-parts-outside-user-turn": isinstance(content, list)
        and len(content) > 1
        and message["role"] != "user",
        "tool-call": calls,
        "json-result": message["role"] == "tool" and '"' in str(content),
        "parallel-calls": len(calls) > 1,
        "text-beside-call": calls and content,
        "string-arguments": any(isinstance(value, str) for value in arguments),
        "object-arguments": any(not isinstance(value, str) for value in arguments),
        "no-call-id": any("id" not in call for call in calls)
        or (message["role"] == "tool" and "tool_call_id" not in message),
        "empty-tool-calls": "tool_calls" in message and not calls,
        "null-content": content is None and not calls,
        "empty-content": content in ("", []) and not calls,
        "reasoning": message.get("reasoning_content") or message.get("reasoning"),
        "tools-in-system": message.get("tools"),
    }
    return {name for name, is_there in present.items() if is_there}


def reads(template: str, pattern: str) -> bool:
    """Return whether the template's code, as opposed to its literal text, uses such a name."""
    without_comments = re.sub(r"(?s)\{#.*?(?:#\}|\Z)", "", template)
    code = " ".join(re.findall(r"(?s)\{[{%].*?(?:[%}]\}|\Z)", without_comments))
    # A string of one word may be a key, and is kept as an attribute; longer ones are prose.
    code = re.sub(
        r"""(?s)(["'])((?:\\.|(?!\1)[^\\])*)\1""",
        lambda m: f".{m[2]}" if m[2].isidentifier() else " ",
        code,
    )
    return bool(re.search(pattern, code))


def lists_tools(template: str) -> bool:
    return reads(template, r"(?<![.\w])tools\b")


def claims_tools(template: str) -> bool:
    return lists_tools(template) or reads(template, r"\btool_calls\b")
