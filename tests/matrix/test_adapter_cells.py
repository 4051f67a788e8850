import json

import pytest

from vllm_compat.core.errors import UsageError
from vllm_compat.core.settings import Settings
from vllm_compat.inputs.adapters import design_of
from vllm_compat.run.planning import plan
from vllm_compat_worker.weights.hollow import write_safetensors


@pytest.fixture
def cells(index, model, tmp_path):
    model("chat")

    def of(config, text="", **flags):
        (tmp_path / "lora").mkdir(exist_ok=True)
        (tmp_path / "lora/adapter_config.json").write_text(json.dumps(config))
        (tmp_path / "matrix.toml").write_text(f'vllm = "0.8.5"\nadapters = "lora"\n{text}')
        return plan(["matrix.toml"], flags, Settings())

    return of


@pytest.mark.parametrize("flags", [{}, {"models": "chat"}])
def test_an_adapter_adds_a_load_cell_to_those_of_its_base(cells, flags):
    assert [cell.id for cell in cells({"base_model_name_or_path": "chat"}, **flags)] == [
        "load[chat, vllm 0.8.5]",
        "load[chat with adapter lora, vllm 0.8.5]",
        "template[chat, vllm 0.8.5]",
    ]


def test_a_rule_picks_an_adapters_cells(cells):
    found = cells({}, 'models = "chat"\nchecks = "load"\n[[exclude]]\nadapter = "lora"')
    assert [cell.id for cell in found] == ["load[chat, vllm 0.8.5]"]


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        ({}, {}, "names no base"),
        ({"base_model_name_or_path": "./gone"}, {}, "Name the base"),
        ({"r": "8"}, {"models": "chat"}, "'r' has the wrong type"),
        ({}, {"models": "arch:*"}, "one whole model"),
        ({}, {"models": "chat", "adapters": "chat"}, "has no adapter_config.json"),
    ],
)
def test_bad_input_names_its_cause(cells, config, flags, words):
    with pytest.raises(UsageError, match=words):
        cells(config, **flags)


def test_a_verdict_depends_on_the_adapters_files(cells, tmp_path):
    (_, cell, _) = cells({}, models="chat")
    before = cell.fingerprint
    (tmp_path / "lora/adapter_model.safetensors").write_bytes(b"")
    assert plan(["matrix.toml"], {"models": "chat"}, Settings())[1].fingerprint != before


def test_the_miniature_keeps_a_setting_of_a_layer_that_it_lacks(cells, tmp_path):
    config = {"r": 4, "lora_alpha": 8, "alpha_pattern": {"layers.30.up": 64}}
    adapter = cells(config, models="chat")[1].model.own_adapter
    names = [f"base_model.model.layers.{n}.{part}" for n in (0, 30, 31) for part in ("up", "down")]
    tensors = {f"{name}.lora_{half}.weight": ("F32", (4, 4)) for name in names for half in "AB"}
    write_safetensors(tmp_path / "lora/adapter_model.safetensors", tensors)
    assert design_of(adapter)["modules"] == {"layers.N.up": [4, 64], "layers.N.down": [4, 8]}
