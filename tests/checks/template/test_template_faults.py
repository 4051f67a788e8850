"""What counts as a fault in a prompt. A Python function stands for the template."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_compat.checks.template import shapes, strategies
from vllm_compat.checks.template.examples import by_capability
from vllm_compat.checks.template.faults import find_faults
from vllm_compat.checks.template.renderer import rule_out_bug_in_rendering
from vllm_compat.checks.template.smaller_requests import smallest_request
from vllm_compat.core.crash import Crash, Frame
from vllm_compat.core.errors import HarnessError
from vllm_compat.core.settings import CAPABILITIES

OURS = Frame("vllm_compat_worker.probes.chat", "chat.py", 1, "render_with_transformers", "")
TEMPLATE = Frame("<template>", "<template>", 7, "top-level template code", "")
VLLM = Frame("vllm.entrypoints.chat_utils", "chat_utils.py", 1, "parse", "")


def faithful(request):
    def texts(value):
        if isinstance(value, dict | list):
            return " ".join(map(texts, value.values() if isinstance(value, dict) else value))
        return value if isinstance(value, str) else ""

    return texts(request)


@pytest.mark.parametrize("via", ["vllm", "transformers"])
@given(data=st.data(), ordinary=st.booleans())
def test_a_faithful_rendering_has_no_fault(via, data, ordinary):
    request = data.draw(strategies.conversations(via, ordinary))
    assert find_faults(request, faithful) == []
    assert shapes.is_ordinary(request, via) or not ordinary


def test_each_example_shows_its_capability():
    examples = by_capability("vllm")
    assert tuple(examples) == CAPABILITIES
    assert all(
        name in shapes.features(request) for name, request in examples.items() if name != "chat"
    )


def test_dropping_old_reasoning_is_no_loss():
    request = by_capability("vllm")["multi-turn"]
    request["messages"][1] = {
        "role": "assistant",
        "content": "<think>Hm</think>Yes",
        "reasoning_content": "Hm",
    }
    assert (
        find_faults(
            request, lambda r: " ".join(m["content"].split("</think>")[-1] for m in r["messages"])
        )
        == []
    )


def test_a_literal_none_is_garbling_and_the_word_is_not():
    request = by_capability("vllm")["null-content"]
    (fault,) = find_faults(request, lambda r: " ".join(str(m["content"]) for m in r["messages"]))
    assert fault.code == "template.garbled"
    assert find_faults(request, lambda r: "None " + faithful(r)) == []


def test_a_loss_is_shrunk():
    def faults_of(request):
        return find_faults(request, lambda r: faithful({**r, "tools": None}))

    request = by_capability("vllm")["parallel-calls"]
    smallest, _ = smallest_request(request, faults_of(request)[0], faults_of)
    assert (len(smallest["messages"]), len(smallest["tools"])) == (1, 1)


@pytest.mark.parametrize(
    ("template", "claims"),
    [
        ("{% if tools %}{% endif %}", True),
        ("{{ m['tool_calls'] }}", True),
        ("Use no tools {# tools #}{{ 'no tools here' }}", False),
        ("{{ m['tools'] }}", False),
    ],
)
def test_only_code_claims_tool_support(template, claims):
    assert shapes.claims_tools(template) == claims


@pytest.mark.parametrize("words", ["No such role", "No space left on device", "CUDA out of memory"])
@pytest.mark.parametrize(
    ("kind", "frames", "code", "line"),
    [
        ("TypeError", [OURS, TEMPLATE], "template.crash", 7),
        ("jinja2.exceptions.TemplateError", [OURS, TEMPLATE], "template.refused", 7),
        ("ValueError", [OURS, VLLM], "template.refused", None),
        ("pydantic_core.ValidationError", [OURS], "template.refused", None),
        ("MemoryError", [OURS], "template.runaway", None),
    ],
)
def test_a_crash_is_judged_by_its_type_and_place(words, kind, frames, code, line):
    def render(request):
        crash = Crash(kind, words, deliberate=True, frames=frames)
        rule_out_bug_in_rendering(crash)
        raise crash

    (fault,) = find_faults(by_capability("vllm")["chat"], render)
    assert (fault.code, fault.evidence.line) == (code, line)


def test_a_crash_in_the_worker_itself_is_our_bug():
    with pytest.raises(HarnessError):
        rule_out_bug_in_rendering(Crash("TypeError", "", frames=[OURS]))


def test_a_crash_on_our_marks_is_no_fault_and_is_not_dropped():
    request, crash, skipped = by_capability("vllm")["chat"], Crash("ValueError", ""), []

    def render(given):
        if given != request:
            raise crash
        return faithful(given)

    assert (find_faults(request, render, skipped.append), skipped) == ([], [crash])
