"""Request fields in a client's source, against the sources of real releases."""

import pytest

from vllm_compat.checks.signature.check import Checker
from vllm_compat.core.settings import Settings
from vllm_compat.inputs.clients import Client
from vllm_compat.inputs.trees import LocalTree, release_tree

pytestmark = pytest.mark.published

CALL = "client.chat.completions.create(model='m', messages=[], {})"


def found(source, release):
    client = Client("app", LocalTree({"app.py": source.encode()}), None)
    outcome = Checker(Settings()).judge(client, release, release_tree(release))
    assert {finding.code for finding in outcome.findings} <= {"request.ignored"}
    return [(finding.name, finding.severity, finding.line) for finding in outcome.findings]


@pytest.mark.parametrize(
    ("source", "line"),
    [
        (CALL.format("extra_body={'guided_json': schema, 'top_k': 3}"), 1),
        (CALL.format("extra_body=dict(guided_json=schema)"), 1),
        ("extra = {}\nextra['guided_json'] = schema\n" + CALL.format("extra_body=extra"), 2),
        ("ChatOpenAI(base_url=url, extra_body={'guided_json': schema})", 1),
        ("requests.post(f'{url}/v1/completions', json={'guided_json': schema})", 1),
    ],
)
def test_a_field_that_is_gone(source, line):
    assert found(source, "0.8.5") == []
    assert found(source, "0.36.0") == [("guided_json", "error", line)]


@pytest.mark.parametrize(
    "fields",
    [
        "{'guided_json': None}",
        "{'guided_json': schema, 'structured_outputs': {'json': schema}}",
        "{'of_another_provider': True}",
        "{'use_beam_search': False, 'early_stopping': False}",
    ],
)
def test_what_does_no_harm(fields):
    source = CALL.format(f"extra_body={fields}")
    assert found(source, "0.8.5") == found(source, "0.36.0") == []


def test_a_field_that_came_later_and_one_that_is_misspelt():
    source = CALL.format("extra_body={'structured_outputs': rules, 'repetition_penality': 2}")
    assert [name for name, *_ in found(source, "0.8.5")] == [
        "structured_outputs",
        "repetition_penality",
    ]


def test_a_field_under_a_condition_or_an_ignore_comment_fails_nothing():
    call = CALL.format("extra_body={'guided_json': schema}")
    assert found(f"if is_old:\n    {call}", "0.36.0") == [("guided_json", "warning", 2)]
    assert found(f"{call}  # vllm-compat: ignore a proxy", "0.36.0") == [("guided_json", "note", 1)]
