"""A template may ask for one form of call and print another, and vLLM's own pairs get no false alarm."""

import contextlib
import importlib

import documented_pairs
import pytest

from vllm_compat.checks.context import Context
from vllm_compat.core.settings import Settings

EXAMPLE = "tool_chat_template_{}.jinja".format
# The release has these templates too, but its docs name no parser beside them.
UNDOCUMENTED = {
    "gemma3_pythonic": "pythonic",
    "hermes": "hermes",
    "hunyuan_a13b": "hunyuan_a13b",
    "llama4_json": "llama4_json",
    "mistral3": "mistral",
    "muse_glimmer": "muse_glimmer",
    "phi4_mini": "phi4_mini_json",
    "qwen3coder": "qwen3_coder",
}
QUICK = [
    (EXAMPLE("toolace"), "pythonic"),
    (EXAMPLE("toolace"), "hermes"),
    (EXAMPLE("llama3.2_pythonic"), "pythonic"),
    (EXAMPLE("gemma3_pythonic"), "pythonic"),
    (EXAMPLE("xlam_llama"), "xlam"),
    (EXAMPLE("phi4_mini"), "phi4_mini_json"),
    (EXAMPLE("phi4_mini"), "llama3_json"),
    ("in-words.jinja", "pythonic"),
]


@pytest.fixture(scope="module")
def examples(tmp_path_factory, newest):
    folder = tmp_path_factory.mktemp("examples")
    return folder, *documented_pairs.write(folder, newest)


def run_pairs(compat, folder, pairs):
    groups = (f'[[group]]\ntemplates = "{t}"\ntool_parsers = "{p}"\n' for t, p in pairs)
    (folder / "pairs.toml").write_text('checks = "tools"\n' + "".join(groups))
    return compat("run", "pairs.toml", "--vllm=latest", cwd=folder)


@pytest.fixture(scope="module")
def quick(compat, examples, root):
    calling = (root / "matrices/templates/calling.jinja").read_text()
    (examples[0] / "in-words.jinja").write_text(f"Use tools by a Python list of calls.{calling}")
    return run_pairs(compat, examples[0], QUICK)


def verdict(run, template, parser):
    """Return the cell, its errors, and its warnings about a plain call."""
    cell = run.cell(template=template, tool_parser=parser)
    warnings = [f for f in run.findings(cell, severity="warning") if "plain call" in f["message"]]
    return cell, run.findings(cell, severity="error"), warnings


@pytest.mark.parametrize("name", ["toolace", "llama3.2_pythonic"])
def test_the_instructed_form_passes_and_the_printed_one_is_a_warning(quick, name):
    cell, _, (warning,) = verdict(quick, EXAMPLE(name), "pythonic")
    assert (cell["status"], cell["covered"]) == ("pass", ["tool-calls"])
    assert (warning["layer"], warning["fix"]) == ("template", None)
    assert "city=Oslo" in warning["details"]["written"]


def test_forms_that_agree_get_no_warning(quick):
    cell, _, warnings = verdict(quick, EXAMPLE("gemma3_pythonic"), "pythonic")
    assert (cell["status"], cell["not_covered"], warnings) == ("pass", [], [])


def test_a_generated_tokenizer_splits_a_calls_last_brackets_as_real_ones_do(quick):
    assert verdict(quick, EXAMPLE("xlam_llama"), "xlam")[0]["status"] == "pass"


def test_a_parser_that_reads_neither_form_fails_and_gets_the_right_one(quick):
    _, (error,), _ = verdict(quick, EXAMPLE("toolace"), "hermes")
    assert error["code"] == "tools.lost"
    assert error["fix"]["serve"].endswith("--tool-call-parser pythonic")


def test_a_parser_that_reads_the_instructed_form_is_not_replaced(quick):
    _, errors, _ = verdict(quick, EXAMPLE("phi4_mini"), "phi4_mini_json")
    # This parser streams nothing at all, which the test below confirms.
    assert {(error["code"], error["fix"]) for error in errors} == {("tools.stream-differs", None)}


@pytest.mark.parametrize("pair", QUICK[-2:])
def test_where_the_form_is_in_doubt_there_is_a_warning_and_a_gap(quick, pair):
    cell, _, (warning,) = verdict(quick, *pair)
    assert (cell["status"], cell["covered"], warning["fix"]) == ("pass", [], None)
    assert "call-form" in [gap["name"] for gap in cell["not_covered"]]


@pytest.mark.thorough
def test_a_warning_about_the_other_form_reproduces(quick):
    quick.assert_reproduces(verdict(quick, EXAMPLE("toolace"), "pythonic")[2][0])


@pytest.mark.thorough
def test_each_documented_pair_passes_or_fails_on_a_real_server(compat, examples, root, monkeypatch):
    folder, pairs, bundled = examples
    assert len(pairs) >= 19
    print(f"{len(pairs)} pairs; {len(bundled)} recipes use a template that is on the hub")
    pairs = [*pairs, *((EXAMPLE(name), parser) for name, parser in UNDOCUMENTED.items())]
    run = run_pairs(compat, folder, pairs)
    monkeypatch.syspath_prepend(root / "benchmarks")
    benchmark = importlib.import_module("tools")
    for template, parser in pairs:
        cell = run.cell(template=template, tool_parser=parser)
        print(template, parser, cell["status"], len(cell["findings"]), cell["reason"])
        if cell["status"] != "pass":
            assert cell["status"] == "fail"
            with contextlib.closing(Context(Settings(), "cpu", print)) as context:
                parsers = benchmark.Parsers(parser)
                trial = benchmark.trial_of(context, str(folder / template), parsers)
                assert trial.error.message in cell["reason"]
                count, disagreements = benchmark.disagreements(trial)
            print(f"  {count} replies of a real server, {len(disagreements)} disagree")
            assert (bool(count), disagreements) == (True, [])
