import json

import pytest

from vllm_compat.checks.requests.replies import reply_changes
from vllm_compat_worker.serving.exchanges import changes, read_response


def answer(reply, status=200):
    return read_response(status, json.dumps(reply))


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        ({"a": [{"b": 1}]}, {"a": [{"b": 2.5, "c": 1}, {"b": 3}]}, []),
        ({"a": None}, {"a": "text"}, []),
        ({"top_logprobs": [{" Friday.": -1}]}, {"top_logprobs": [{"b": -1}]}, []),
        ({"a": 1}, {"a": "1"}, ["`a` is text in place of number"]),
        ({"a": {"b": 1, "c": 2}}, {"a": None}, ["`a` is null in place of object"]),
        ({"a": {"b": 1, "c": 2}, "d": 1}, {"d": 1}, ["`a` is left out"]),
        ({"a": [{"why_text": None}]}, {"a": [{"why": None}]}, ["`a[].why_text` became `why`"]),
        ({"a": 1, "b": 2}, {"in": {"a": 1, "b": 2}}, ["`a`, `b` moved under `in`"]),
    ],
)
def test_changes_of_shape(before, after, said):
    assert [phrase for _, _, phrase in reply_changes(answer(before), answer(after))] == said


def test_an_error_within_a_stream_is_an_error():
    text = 'data: {"choices": []}\n\ndata: {"error": {"message": "It broke."}}\n\ndata: [DONE]\n\n'
    assert read_response(200, text)["error"] == "It broke."
    assert read_response(200, text.partition("\n")[0])["error"] is None


def test_ids_and_moments_are_no_effect_and_a_chosen_id_is():
    first = answer({"id": "cmpl-0123456789abcdef", "created": 1})
    assert not changes(first, answer({"id": "cmpl-fedcba9876543210", "created": 2}))
    assert changes(first, answer({"id": "cmpl-mine", "created": 1}))
