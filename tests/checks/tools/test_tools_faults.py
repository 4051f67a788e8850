"""The codes and causes of faults in a reply, and the shrinking of a call's arguments."""

import dataclasses
import json

import pytest

from vllm_compat.checks.tools.faults import ONE, WHOLE, Exchange, fault_of
from vllm_compat.checks.tools.smaller_arguments import kind_of, smallest_arguments
from vllm_compat.checks.tools.turns import PLAIN_CALL, Case, turn_of
from vllm_compat.core.crash import Crash

CASE = Case("a plain call", turn_of(PLAIN_CALL))


def fault(aspect="arguments", chunk=WHOLE, arguments="{", call_id="a", case=CASE, reply=None):
    call = {"id": call_id, "function": {"name": "get_weather", "arguments": arguments}}
    reply = reply or {"content": "", "reasoning": "", "calls": [call]}
    return fault_of(Exchange(case, {}, {}, chunk, reply, aspect), "it is wrong", is_error=True)


@pytest.mark.parametrize(
    ("aspect", "whole", "streamed"),
    [
        ("no-call", "tools.lost", "tools.stream-differs"),
        ("arguments", "tools.garbled", "tools.stream-differs"),
        ("reasoning", "reasoning.lost", "reasoning.lost"),
    ],
)
def test_a_call_that_is_wrong_only_when_streamed_has_its_code(aspect, whole, streamed):
    assert (fault(aspect, WHOLE).code, fault(aspect, ONE).code) == (whole, streamed)


def test_the_cause_is_what_was_sent_and_received():
    assert fault() == fault(call_id="b", case=dataclasses.replace(CASE, what="one call"))
    assert fault() != fault(arguments="}")
    assert fault() != fault(case=dataclasses.replace(CASE, tool_choice="required"))


def test_the_cause_of_a_hang_is_not_our_word_for_it():
    hangs = [Crash("TimeoutError", words, ending="timeout") for words in ("no answer", "silence")]
    assert fault("error", reply=hangs[0]) == fault("error", reply=hangs[1])
    assert fault("error", reply=hangs[0]) != fault("error", reply=Crash.from_exit(-11))


def test_arguments_are_cut_to_what_gives_the_same_code():
    def fault_with(arguments):
        return fault("arguments" if "<" in json.dumps(arguments) else "no-call")

    given = {"days": 3, "place": {"city": "a < b", "zones": [1, 2]}}
    smallest, found = smallest_arguments(given, fault_with(given), fault_with)
    assert (smallest, found.code) == ({"place": "<"}, "tools.garbled")
    assert kind_of(smallest) == kind_of({"x": "a<"}) != kind_of({"x": ">"})
