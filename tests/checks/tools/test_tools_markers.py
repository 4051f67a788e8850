import pytest

from vllm_compat.checks.tools import markers


def test_a_closing_tag_is_a_token_only_beside_its_opening_tag():
    text = "<tool_call><function=f></function></tool_call>[TOOL_CALLS]<|end|>"
    assert markers.tokens_in(text) == ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|end|>"]


@pytest.mark.parametrize(
    ("source", "pair"),
    [
        ("x.split('</think>')", ("<think>", "</think>")),
        ("[THINK]", ("[THINK]", "[/THINK]")),
        ("<|thinking|><tool_call>", None),
    ],
)
def test_thinking_is_marked_by_a_pair_that_mirrors(source, pair):
    assert markers.thinking_pair(source) == pair


def test_a_shared_start_never_ends_inside_a_marker():
    assert markers.shared_start("bot<think>", "bot<tool_call>") == len("bot")
    assert markers.shared_start("bot<think>a", "bot<think>b") == len("bot<think>")
