import json

import pytest

from vllm_compat.checks.template import shapes
from vllm_compat.core.errors import UsageError
from vllm_compat.inputs.conversations import read_conversations

MESSAGES = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "北京"}]
SHAREGPT = {"system": "Hi", "conversations": [{"from": "human", "value": "北京"}]}


def read(folder, text):
    (folder / "c.json").write_text(text, encoding="utf-8")
    return read_conversations(folder / "c.json")


@pytest.mark.parametrize(
    "record",
    [
        MESSAGES,
        {"model": "m", "messages": MESSAGES},
        SHAREGPT,
        [{"Role": "SYSTEM", "Content": "Hi"}, {"role": " User", "content": "北京"}],
        {"System": "Hi", "Conversations": [{"From": "Human", "Value": "北京"}]},
    ],
)
def test_each_format_reads_the_same(tmp_path, record):
    expected = [{"messages": MESSAGES}]
    assert read(tmp_path, json.dumps(record, indent=1)) == expected
    assert read(tmp_path, json.dumps([record, record])) == expected * 2
    assert (
        read(tmp_path, f"\ufeff{json.dumps(record)}\r\n\r\n" + json.dumps(record)) == expected * 2
    )


def test_sharegpt_tool_use_becomes_an_ordinary_round_trip(tmp_path):
    call = json.dumps({"name": "tide", "arguments": {"port": "Oslo"}})
    turns = [("human", "When?"), ("function_call", call), ("observation", "Noon")]
    record = {
        "conversations": [{"from": a, "value": b} for a, b in turns],
        "tools": '[{"name": "tide"}]',
    }
    (request,) = read(tmp_path, json.dumps(record))
    assert shapes.features(request) == {"tools", "tool-call", "tool-result", "string-arguments"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[\n{"role": "user",}]', "c.json:2:"),
        (
            '{"messages": [{"role": "user"}]}\n{"messages": [{"content": ""}]}',
            "c.json:2: message 1 has no 'role'",
        ),
        ('[{"role": "user", "content": 1}]', "message 1 has a 'content'"),
        ('[{"role": "user", "Role": "tool"}]', "message 1 has the same key in two spellings"),
        ('[{"role": "user"}]\n' * 10_001, "over 10,000 conversations"),
        ('[{"role": "user", "a": ' + "[" * 51 + "]" * 51 + "}]", "more than 50 levels"),
        ("", "no conversation"),
        ("[" * 10**5, "nested too deeply"),
    ],
    ids=range(8),
)
def test_a_malformed_file_names_the_cause_and_the_place(tmp_path, text, words):
    with pytest.raises(UsageError) as refusal:
        read(tmp_path, text)
    assert words in str(refusal.value)


CLEAN = [{"role": "user", "content": "Owls?\nName one."}, {"role": "assistant", "content": "Barn."}]


def turns(role, text, names=("user", "assistant"), **more):
    return [
        {role: name, text: own["content"], **more} for name, own in zip(names, CLEAN, strict=True)
    ]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": turns("role", "value")},
        {"messages": turns("role", "value", content=None)},
        {"conversations": turns("from", "content", ("human", "gpt"))},
        {"conversations": turns("role", "value", ("human", "gpt"))},
        {"messages": turns("role", "content", **{"from": "web"})},
        {"from": "web", "messages": CLEAN},
        {"messages": None, "conversations": turns("from", "value")},
        {"messages": json.dumps(CLEAN)},
        {"instruction": "Owls?", "input": "Name one.", "output": "Barn.", "history": None},
    ],
)
def test_a_dataset_in_mixed_spellings_gives_the_clean_conversation(tmp_path, record):
    (path := tmp_path / "a.jsonl").write_text(f"{json.dumps(record)}\n" * 2)
    assert read_conversations(path) == [{"messages": CLEAN}] * 2


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": turns("role", "text")}, "its text under 'text'"),
        ({"messages": turns("role", "content", value="Other")}, "another under 'value'"),
        ({"prompt": "Owls?", "completion": "Barn."}, "it has 'prompt', 'completion'"),
        ({"instruction": ["Owls?"]}, "Alpaca"),
    ],
)
def test_text_that_would_be_lost_is_named(tmp_path, record, cause):
    (path := tmp_path / "a.json").write_text(json.dumps([record]))
    with pytest.raises(UsageError, match=cause):
        read_conversations(path)
