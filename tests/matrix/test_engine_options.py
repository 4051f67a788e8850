"""Options are held against the real releases' sources."""

import pytest

from vllm_compat.cli import main
from vllm_compat.core.errors import UsageError
from vllm_compat.core.settings import Settings
from vllm_compat.run.planning import plan

pytestmark = pytest.mark.published


def planned(option, *releases, is_gate=True):
    flags = {"models": "arch:LlamaForCausalLM", "vllm": list(releases), "options": {option: 1}}
    return plan([], flags, Settings(), is_gate=is_gate)


@pytest.mark.parametrize("release", ["0.5.3", "0.8.5", "latest"])
def test_a_misspelt_option_is_bad_input(release):
    assert planned("max_lora_rank", release)
    with pytest.raises(UsageError, match="'max_lora_rnak'; did you mean 'max_lora_rank'"):
        planned("max_lora_rnak", release)


def test_one_release_that_has_the_option_is_enough():
    assert planned("runner", "0.8.5", "latest")
    assert planned("task", "0.8.5", "latest")
    with pytest.raises(UsageError, match="'runner'"):
        planned("runner", "0.8.5")


def test_a_bug_report_may_have_such_an_option():
    assert planned("runner", "0.8.5", is_gate=False)


def test_a_release_whose_source_does_not_say_is_left_to_answer(index, model):
    flags = {"models": str(model()), "vllm": "0.8.5", "options": {"anything": 1}}
    assert plan([], flags, Settings(), is_gate=True)


def test_both_fronts_refuse_it(pytester):
    text = 'vllm = "0.8.5"\nmodels = "arch:LlamaForCausalLM"\noptions = { max_lora_rnak = 8 }'
    matrix = pytester.makefile(".toml", text)
    assert main(["run", str(matrix)]) == 2
    assert pytester.runpytest(f"--compat-matrix={matrix}").ret == pytest.ExitCode.USAGE_ERROR
