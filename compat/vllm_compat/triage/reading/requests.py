"""The requests and conversations that a report quotes. They are parsed, and never evaluated."""

import ast
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

from vllm_compat.inputs.requests.bodies import PLACEHOLDER
from vllm_compat.inputs.requests.fields import CLASSES
from vllm_compat.inputs.trees import parse_source
from .text import redact

MAX_TRIES = 6
MAX_CHARACTERS = 50_000
MESSAGES = re.compile(r"""(?=\[\s{0,200}\{\s{0,200}['"](?:role|content)['"] ?:)""")
TOOLS_LIST = re.compile(r"""tools['"]? {0,2}[:=] {0,2}(?=\[\s{0,200}\{)""")
BODY = re.compile(r"""(?=\{\s{0,200}['"](?:model|messages|prompt|input|query)['"] ?:)""")
CALL = re.compile(r"\.(chat\.completions|completions|embeddings|responses)\.(?:create|parse)(?=\()")
ADDRESS = re.compile(rf"(?:/v\d|\d)/({'|'.join(CLASSES)})\b")
STRING_OR_BRACKET = re.compile(r"""(["'])(?:\\.|(?!\1)[^\\\n])*\1?|[\[\]{}()]""")
# The route of a body without an address, by a key of it.
ROUTES = {"messages": "chat/completions", "prompt": "completions", "query": "rerank"}
ROUTES |= {"text_1": "score", "input": "embeddings"}
# A server would run or import these, or they are the client library's own.
NOT_SENT = re.compile(r"template$|processor|xargs|kv_transfer|^extra_(headers|query)$|^timeout$")
JSON_WORDS = {"true": True, "false": False, "null": None}
TOOLS = r"\btools?\b|\btool[_ -]?call|function[_ -]?call|工具|函数调用"
SYSTEM = r"\bsystem (?:message|turn|prompt|role)|(?:系统|system ?)(?:消息|提示)"
PARTS = r"content parts|list of parts|content (?:is|as) a list|列表"


def find_conversations(text: str) -> list[dict[str, Any]]:
    """Find the conversations that are written out in full."""
    lists, tools = (
        [value for _, value in _values(start, text) if "Ellipsis" not in repr(value)]
        for start in (MESSAGES, TOOLS_LIST)
    )
    return [{"messages": one, **({"tools": tools[0]} if tools else {})} for one in lists]


def find_requests(text: str) -> list[tuple[str, dict[str, Any]]]:
    """Find each request's endpoint and body, in JSON or in a call of OpenAI's client.

    A value that is not written out is `...`.
    """
    found = []
    for call, body in _values(CALL, text):
        extra = body.pop("extra_body", None)
        found.append((call[1].replace(".", "/"), body | (extra if type(extra) is dict else {})))
    for start, body in _values(BODY, text):
        addresses = ADDRESS.findall(text, max(start.end() - 400, 0), start.end())
        if guesses := [route for key, route in ROUTES.items() if key in body]:
            found.append(([*addresses[::-1], *guesses][0], body))
    return found


def as_sent(value: Any, key: str = "") -> Any:
    """Return a body without code and addresses, and with a text for what is not written out."""
    if isinstance(value, dict):
        kept = (k for k, v in value.items() if v is not ... or k in (*ROUTES, "content", "text"))
        return {name: as_sent(value[name], name) for name in kept if not NOT_SENT.search(name)}
    if key == "messages" and (value is ... or (type(value) is list and ... in value)):
        return [{"role": "user", "content": PLACEHOLDER}]
    if isinstance(value, list):
        return list(map(as_sent, value))
    return PLACEHOLDER if value is ... or "://" in str(value) else value


def _values(start: re.Pattern[str], text: str) -> Iterator[tuple[re.Match[str], Any]]:
    """Yield each match with what the brackets that open after it hold."""
    for found in itertools.islice(start.finditer(text), MAX_TRIES):
        part, depth = text[found.end() : found.end() + MAX_CHARACTERS], 0
        for token in STRING_OR_BRACKET.finditer(part):
            depth += (token[0] in "[{(") - (token[0] in "]})")
            if depth == 0:
                source = "f" * part.startswith("(") + redact(part[: token.end()])
                try:
                    (statement,) = parse_source(source).body
                    if isinstance(statement, ast.Expr) and (value := _value(statement.value, True)):
                        yield from [(found, value)] * (value is not ...)
                except (ValueError, SyntaxError, RecursionError, MemoryError):
                    pass
                break


def _value(node: ast.expr | None, may_be_call: bool = False) -> Any:
    match node:
        case ast.Constant(value=str() | int() | float() | None as value):
            return ... if isinstance(value, float) and not math.isfinite(value) else value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(number))):
            return -number
        case ast.Name(id=name):
            return JSON_WORDS.get(name, ...)
        case ast.List(elts=items):
            return list(map(_value, items))
        case ast.Dict(keys=keys, values=values):
            pairs = zip(map(_value, keys), values, strict=True)
            return {str(key): _value(inner) for key, inner in pairs if key is not ...}
        case ast.Call(keywords=keywords) if may_be_call:
            return {keyword.arg: _value(keyword.value) for keyword in keywords if keyword.arg}
    return ...


def find_capabilities(text: str) -> list[str]:
    """Guess the kinds of conversation that the report is about, likeliest first."""
    tools, system, parts = (re.search(words, text, re.I | re.A) for words in (TOOLS, SYSTEM, PARTS))
    ordinary, vendor = ["tools", "tool-call", "tool-result"], ["tools-in-system"]
    with_tools = vendor + ordinary if system else ordinary + vendor
    return with_tools * bool(tools) + ["system"] * bool(system) + ["text-parts"] * bool(parts)
