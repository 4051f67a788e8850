import json
import shutil

import pytest

from vllm_compat_worker.weights.hollow import write_safetensors

OLD, NEW = "llamafactory==0.9.0:glm4", "llamafactory==0.9.2:glm4"


@pytest.fixture(scope="module")
def run(compat, checkpoint, root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    (folder / "adapter").mkdir()
    (folder / "chat").mkdir()
    shutil.copy(checkpoint(vocab_size=512) / "config.json", folder / "chat")
    template = (root / "matrices/templates/base.jinja").read_text()
    (folder / "chat/tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": "chat",
        "task_type": "CAUSAL_LM",
        "r": 16,
        "lora_alpha": 16,
        "target_modules": ["q_proj", "v_proj"],
    }
    (folder / "adapter/adapter_config.json").write_text(json.dumps(config))
    halves = {"A": [16, 3584], "B": [3584, 16]}
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    tensors = {f"{module}.lora_{half}.weight": ("F32", shape) for half, shape in halves.items()}
    write_safetensors(folder / "adapter/adapter_model.safetensors", tensors)
    (folder / "matrix.toml").write_text(f"""
        [[group]]
        vllm = "0.5.3"
        models = "chat"
        exports = ["{OLD}", "{NEW}"]
        messages = {json.dumps(str(root / "matrices/templates/tools-in-system-turn.json"))}
        via = "transformers"

        [[group]]
        vllm = "0.8.5"
        models = "chat"
        exports = "peft"
        checks = "load"

        [[group]]
        vllm = "0.8.5"
        models = "adapter"
        checks = "load"
    """)
    return compat("run", folder / "matrix.toml", "--device", "cpu")


@pytest.mark.parametrize(
    ("variant", "release"),
    [(f"merged by {OLD}", "0.5.3"), (f"merged by {NEW}", "0.5.3"), ("with lora_request", "0.8.5")],
)
def test_merges_and_adapters_agree_with_peft(run, variant, release):
    cell = run.cell(name=f"chat {variant}", check="load", vllm=release)
    assert (cell["status"], "PEFT" in cell["reason"]) == ("pass", True), cell


def test_a_cpu_path_without_lora_is_no_failure(run):
    assert run.cell(name="chat with lora_request", vllm="0.5.3")["status"] == "untested"


def test_only_the_old_export_breaks_the_template(run):
    statuses = [
        run.cell(name=name, check="template")["status"]
        for name in ("chat", f"chat merged by {OLD}", f"chat merged by {NEW}")
    ]
    assert statuses == ["pass", "fail", "pass"]
    cell = run.cell(name=f"chat merged by {OLD}", check="template")
    (finding,) = run.findings(cell, code="template.crash", severity="error", line=1)
    assert finding["error"] == 'TypeError: can only concatenate str (not "NoneType") to str'
    assert (finding["layer"], finding["fix"]["verified"]) == ("template", True)
    run.assert_reproduces(finding)


def test_an_adapter_that_was_never_merged_is_served_on_its_base(run):
    (finding,) = run.findings(run.cell(model="adapter"))
    assert (finding["code"], finding["layer"]) == ("load.crash", "checkpoint")
    assert "--enable-lora --max-lora-rank 16" in finding["fix"]["serve"]
    run.assert_fix_works(finding)
