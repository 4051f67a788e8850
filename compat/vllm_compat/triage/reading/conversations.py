"""The conversations that a report quotes, or the kinds of conversation that it speaks of."""

import ast
import itertools
import json
import re
import warnings
from typing import Any

from .text import redact

MAX_TRIES = 6
MAX_CHARACTERS = 50_000
OPENING = re.compile(r"""\[\s{0,200}\{\s{0,200}['"](?:role|content)['"] ?:""")
TOOLS_OPENING = re.compile(r"""tools['"]? {0,2}[:=] {0,2}(?=\[\s{0,200}\{)""")
STRING_OR_BRACKET = re.compile(r"""(["'])(?:\\.|(?!\1)[^\\\n])*\1?|[\[\]]""")
TOOLS = r"\btools?\b|\btool[_ -]?call|function[_ -]?call|工具|函数调用"
SYSTEM = r"\bsystem (?:message|turn|prompt|role)|(?:系统|system ?)(?:消息|提示)"
PARTS = r"content parts|list of parts|content (?:is|as) a list|列表"


def find_conversations(text: str) -> list[dict[str, Any]]:
    """Find conversations that are written as literals. They are parsed, and never evaluated."""
    lists = [_literal(text, found.start()) for found in _first(OPENING, text)]
    tools = next(filter(None, (_literal(text, m.end()) for m in _first(TOOLS_OPENING, text))), None)
    more = {"tools": tools} if tools else {}
    return [{"messages": messages, **more} for messages in lists if messages]


def _first(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    return list(itertools.islice(pattern.finditer(text), MAX_TRIES))


def _literal(text: str, start: int) -> Any:
    part, depth = text[start : start + MAX_CHARACTERS], 0
    for found in STRING_OR_BRACKET.finditer(part):
        depth += {"[": 1, "]": -1}.get(found[0], 0)
        if depth == 0:
            return _parsed(redact(part[: found.end()]))
    return None


def _parsed(source: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return json.loads(json.dumps(parse(source), allow_nan=False))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def find_capabilities(text: str) -> list[str]:
    """Guess the kinds of conversation that the report is about, likeliest first."""
    tools, system, parts = (re.search(words, text, re.I | re.A) for words in (TOOLS, SYSTEM, PARTS))
    ordinary, vendor = ["tools", "tool-call", "tool-result"], ["tools-in-system"]
    with_tools = vendor + ordinary if system else ordinary + vendor
    return with_tools * bool(tools) + ["system"] * bool(system) + ["text-parts"] * bool(parts)
