"""Hypothesis strategies for conversations. Run as a module, it prints a seeded sample."""

import json
import sys
from typing import Any

from hypothesis import strategies as st

from vllm_compat.checks.sampling import distinct_examples
from .examples import TOOLS, Message, parts, round_trip, say
from .shapes import Request

ORDINARY_EXAMPLES, UNUSUAL_EXAMPLES = 20, 30
PLAIN_TEXT = st.sampled_from(["Hello", "What now?", "Line one\nline two", "It's 5 < 6 & more"])
ANY_TEXT = PLAIN_TEXT | st.sampled_from(["北京的天气", "café ☕", 'Say "hi"', " padded "])


def contents(ordinary: bool, most_parts: int = 2) -> st.SearchStrategy[Any]:
    text = PLAIN_TEXT if ordinary else ANY_TEXT
    as_parts = st.lists(text, min_size=1, max_size=most_parts).map(lambda texts: parts(*texts))
    return st.one_of(text, text, as_parts) if ordinary else st.one_of(text, as_parts, st.just(""))


@st.composite
def round_trips(draw: st.DrawFn, as_text: bool, ordinary: bool) -> list[Message]:
    if ordinary:
        return round_trip(as_text, text=draw(st.sampled_from([None, ""])), result=draw(PLAIN_TEXT))
    rarely = st.sampled_from([False, False, False, True])
    return round_trip(
        as_text != draw(rarely),
        count=draw(st.integers(1, 2)),
        text=draw(st.none() | ANY_TEXT),
        city=draw(st.sampled_from(["Oslo", "北京"])),
        result=draw(contents(False) | st.just('{"sky": "clear"}')),
        ids=not draw(rarely),
    )


@st.composite
def conversations(draw: st.DrawFn, via: str, ordinary: bool) -> Request:
    content = contents(ordinary, 1 if ordinary else 2)
    request: Request = {"messages": []}
    messages = request["messages"]
    if draw(st.booleans()):
        messages.append(say("system", draw(content)))
        if not ordinary and draw(st.booleans()):
            messages[0].update(content=draw(st.none() | content), tools=TOOLS[:1])
    if draw(st.booleans()):
        request["tools"] = TOOLS
    extras: list[Message] = (
        [{}] if ordinary else [{}, {"tool_calls": []}, {"reasoning_content": "Hmm"}]
    )
    turns = draw(st.integers(1, 3))
    # An ordinary conversation has at most one round trip.
    tool_turns = draw(st.sets(st.integers(0, turns - 1), max_size=1 if ordinary else 2))
    for turn in range(turns):
        messages.append(say("user", draw(contents(ordinary))))
        if "tools" in request and turn in tool_turns:
            messages += draw(round_trips(via == "vllm", ordinary))
        messages.append(say("assistant", draw(content), **draw(st.sampled_from(extras))))
    if ordinary or draw(st.booleans()):
        messages.pop()
    else:
        request["add_generation_prompt"] = False
    return request


def sample(via: str) -> list[Request]:
    ordinary = distinct_examples(conversations(via, True), ORDINARY_EXAMPLES)
    return ordinary + distinct_examples(conversations(via, False), UNUSUAL_EXAMPLES)


if __name__ == "__main__":
    print(json.dumps(sample(sys.argv[1])))
