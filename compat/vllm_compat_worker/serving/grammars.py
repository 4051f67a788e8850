"""What a model writes when the server constrains it, as it does for `tool_choice`."""

from __future__ import annotations

import functools
import json
from typing import Any

from ..protocol import Written


def within_grammar(sampling: Any, written: Written, may_think: bool) -> str | None:
    """Return the text, or None if the grammar forbids it and does not say what else to write.

    With a reasoning parser, a grammar holds only once the thinking has ended, but then at once:
    even the white space after the closing marker is subject to it.
    """
    rules = getattr(sampling, "structured_outputs", None) or getattr(
        sampling, "guided_decoding", None
    )
    text, thinking, calls = written["text"], written["thinking"], written["turn"]["calls"]
    if rules is None:
        return text
    if rules.json is not None and calls:
        schema = json.loads(rules.json) if isinstance(rules.json, str) else rules.json
        listed = [{"name": call["name"], "parameters": call["arguments"]} for call in calls]
        value = listed if schema.get("type") == "array" else calls[0]["arguments"]
        if may_think:
            return thinking.rstrip() + json.dumps(value, ensure_ascii=False)
        return None if written["turn"]["reasoning"] else json.dumps(value, ensure_ascii=False)
    if tag := getattr(rules, "structural_tag", None):
        ended = thinking.rstrip() if may_think else ""
        rest = text[len(ended) :]
        for lead, allowed in (("", text), (ended, rest), (ended, rest.lstrip())):
            if _accepts(tag, allowed):
                return lead + allowed
    return None


def _accepts(tag: str, text: str) -> bool:
    import xgrammar

    return bool(
        xgrammar.GrammarMatcher(_compiler().compile_structural_tag(tag)).accept_string(text)
    )


@functools.cache
def _compiler() -> Any:
    import xgrammar

    return xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]), max_threads=1)
