"""The catalogues against each other, and against the code that uses them."""

import ast
import string
from pathlib import Path

import pytest

from vllm_compat.triage import sentences
from vllm_compat.triage.answer import Fix
from vllm_compat.triage.sentences import CATALOGUES, Text, release_ranges, sentence


def uses():
    """Each call of `sentence` in triage, as its id and the names of its arguments."""
    files = Path(sentences.__file__).parent.rglob("*.py")
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    return {
        (ast.literal_eval(node.args[0]), frozenset(keyword.arg for keyword in node.keywords))
        for node in nodes
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "sentence"
    }


@pytest.mark.parametrize("language", vars(Text()))
def test_each_language_has_just_the_ids_and_placeholders_that_the_code_uses(language):
    entries = {
        (id, frozenset(name for _, name, _, _ in string.Formatter().parse(text) if name))
        for id, text in CATALOGUES[language].items()
    }
    assert entries == uses()


def test_an_argument_is_translated_only_if_it_is_a_text():
    releases = release_ranges("vllm", "0.5.3 to 0.8.5")
    text = sentence("name-is-only-in", name="{1} 1 to 2", releases=releases)
    assert text == Text(
        "`{1} 1 to 2` is only in vLLM 0.5.3 to 0.8.5.",
        "`{1} 1 to 2` 只存在于 vLLM 0.5.3 至 0.8.5。",
    )


def test_a_checks_fix_is_told_in_chinese_by_its_flags():
    fix = {"summary": "Pass a=1.", "serve": "--a 1", "verified": True}
    assert Fix.of_check(fix).summary == Text("Pass a=1.", "请用 `--a 1` 启动服务：Pass a=1.")
    assert Fix.of_check({**fix, "serve": None}).summary.zh == "Pass a=1."
