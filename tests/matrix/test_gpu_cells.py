import dataclasses

import pytest

from vllm_compat.checks.context import Context
from vllm_compat.checks.model.stage import Subject
from vllm_compat.core.errors import UsageError
from vllm_compat.core.settings import Settings
from vllm_compat.run.planning import plan
from vllm_compat.runtime.cards import find_card
from vllm_compat.runtime.gpus import GIB

FLAGS = {"models": ["arch:BertModel"], "vllm": ["0.8.5"]}


@pytest.mark.parametrize("text", ["8.6:24", "sm_86-24GB", "sm86,24", " 8.6 24 GiB", "8.6/24.0g"])
def test_a_card_can_be_described(text):
    card = find_card(text)
    assert (card.capability, card.memory, card.source) == ((8, 6), 24 * GIB, text)


@pytest.mark.parametrize("text", ["A100", "NVIDIA A100", "a100-80gb"])
def test_a_card_can_be_named(text):
    assert find_card(text).description() == find_card("a100").description()


@pytest.mark.parametrize("text", ["h10", "8.6", "8.6:0", "24:8.6", "8.6:-1", "a100,h100"])
def test_an_unknown_card_is_refused(index, text):
    with pytest.raises(UsageError, match=r"Unknown GPU .* such as 8\.6:24"):
        plan([], {**FLAGS, "gpus": [text]}, Settings())


def test_cards_are_an_axis_that_a_matrix_can_exclude_from(index, tmp_path):
    matrix = tmp_path / "matrix.toml"
    matrix.write_text('gpus = ["t4", "h100"]\n[[exclude]]\ngpu = "t4"\ncheck = "pooling"\n')
    assert [cell.id for cell in plan([str(matrix)], FLAGS, Settings())] == [
        "load[arch:BertModel, for t4, vllm 0.8.5]",
        "load[arch:BertModel, for h100, vllm 0.8.5]",
        "pooling[arch:BertModel, for h100, vllm 0.8.5]",
    ]


def test_the_miniature_keeps_the_options_that_change_results(index):
    options = {"tensor_parallel_size": 4, "dtype": "half", "enforce_eager": False}
    cell = plan([], {**FLAGS, "gpus": ["t4"], "options": options}, Settings())[0]
    assert Subject(cell, None, None, ["load"], None).model.options == {"dtype": "half"}
    context = Context(Settings(), "cuda", print)
    assert [
        context.for_cell(c).device for c in (cell, dataclasses.replace(cell, for_gpu=None))
    ] == ["cpu", "cuda"]


def test_a_wrong_value_is_refused_whichever_checks_are_chosen(index):
    with pytest.raises(UsageError, match="Unknown capability"):
        plan([], {**FLAGS, "checks": ["load"], "require": ["nothing"]}, Settings())
