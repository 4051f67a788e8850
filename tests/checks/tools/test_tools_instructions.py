"""The form in which a prompt tells the model to write a call."""

import time

import pytest

from vllm_compat.checks.tools.instructions import other_form, unmet_demand
from vllm_compat.checks.tools.turns import PLAIN_CALL, call_with

BARE = '{"name": "get_weather", "arguments": {"city": "Oslo"}}'
TAGGED = f"<tool_call>\n{BARE}\n</tool_call>"
PYTHON = "[get_weather(city='Oslo')]"
SKETCH = '{"name": <which>, "arguments": <what>}'


@pytest.mark.parametrize(
    ("prompt", "past", "written"),
    [
        (f"Write run[{SKETCH}, ...]", BARE, f"run[{BARE}]"),
        (f"Write <tool_call>\n{SKETCH}\n</tool_call><|end|>", BARE, TAGGED),
        (f"Write <tool_call>\n{SKETCH}\n</tool_call>", "", TAGGED),
        (f"An object is {SKETCH}. So: <tool_call>\n{SKETCH}\n</tool_call>", BARE, TAGGED),
        (f"[TOOL_CALLS] [{SKETCH}] [/AVAILABLE_TOOLS]", BARE, f"[TOOL_CALLS] [{BARE}]"),
        (f"<|calls_begin|>{SKETCH}<|calls_end|>", BARE, f"<|calls_begin|>{BARE}<|calls_end|>"),
        (f'{{"tool_calls": [{SKETCH}]}}', BARE, f'{{"tool_calls": [{BARE}]}}'),
        ('{"arguments": {"a": 1, "b": 2}, "name": "f"}', PYTHON, BARE),
        (SKETCH, BARE.replace("arguments", "parameters"), BARE),
        ("Write [f(a=b), g(c)]", "[get_weather(city=Oslo)]", PYTHON),
        ("<example>\n[f(a=b)]\n</example>", TAGGED, PYTHON),
        (
            '<invoke name="F">\n<arg name="K">V</arg>\n<arg name="L">W</arg>\n</invoke>',
            BARE,
            '<invoke name="get_weather">\n<arg name="city">Oslo</arg>\n</invoke>',
        ),
    ],
)
def test_an_example_that_past_calls_do_not_follow_gives_the_form(prompt, past, written):
    assert other_form(prompt, past).write([PLAIN_CALL]) == written


@pytest.mark.parametrize(
    ("prompt", "past"),
    [
        (f"<tool_call>{SKETCH}</tool_call>", TAGGED),
        (f"[{SKETCH}]", f'[TOOL_CALLS] [{BARE[:-1]}, "id": "call00000"}}]'),
        ("[f(a=b)]", '<|call_start|>[get_weather(city="Oslo")]<|call_end|>'),
        (f"Write [f(a=b)] or else <tool_call>{SKETCH}</tool_call>", TAGGED),
        ("Never write [f(a=b)].", TAGGED),
        ("The tools: get_weather(city=None)", TAGGED),
        ('[{"name": "f", "parameters": {\n"type": "object",\n"properties": {}}}]', PYTHON),
        ('You get <tool_response>{"name": "f", "content": "x"}</tool_response>', PYTHON),
    ],
)
def test_past_calls_stand_where_no_example_contradicts_them(prompt, past):
    assert other_form(prompt, past) is None


def test_only_a_list_shows_how_to_write_two_calls():
    calls = [PLAIN_CALL, call_with({"days": [1], "hourly": True}, "f")]
    assert other_form("[f(a=b)]", "").write(calls) == f"{PYTHON[:-1]}, f(days=[1], hourly=True)]"
    assert other_form(SKETCH, "").write(calls) is None


@pytest.mark.parametrize(
    ("prompt", "demand", "fitting", "other"),
    [
        ("Put calls between <tool_call> tags.", "<tool_call>", TAGGED, BARE),
        ("Start your calls with the word RUN.", "Start your calls with the word RUN", "RUN", BARE),
        ("Reply with a Python list.", "Python list", PYTHON, "[get_weather(city=Oslo)]"),
        ("To call one, reply with a JSON object.", "reply with a JSON", BARE, PYTHON),
    ],
)
def test_a_demand_in_words_is_held_against_the_call(prompt, demand, fitting, other):
    assert (unmet_demand(prompt, fitting), unmet_demand(prompt, other)) == (None, demand)


def test_what_surrounds_the_tools_or_is_forbidden_is_no_demand():
    prompt = "<tools><function></function></tools> <|call_library|> Do not use <function_call>."
    assert unmet_demand(prompt, BARE) is None


@pytest.mark.parametrize("piece", ['{"args": ', "start ", "[f(a=", "<a=b><c=d> ", " ", "a"])
def test_a_long_prompt_is_read_quickly(piece):
    prompt, start = piece * 30_000, time.process_time()
    other_form(prompt, BARE)
    unmet_demand(prompt, BARE)
    assert time.process_time() - start < 2
