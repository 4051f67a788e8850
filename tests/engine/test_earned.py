"""A pass or a verified fix stands for the whole check, on real vLLM."""

import json
import re
import shutil

import pytest

UNMENDABLE = ["and-nan", "and-a-stray-token", "and-a-window"]
thorough = pytest.mark.thorough


@pytest.fixture(scope="module")
def folder(samples):
    return samples("hidden_faults")


@pytest.fixture(scope="module")
def run(compat, folder):
    gguf = shutil.copytree(folder / "gpt2", folder / "gguf")
    (gguf / "model.safetensors").unlink()
    (gguf / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    (folder / "matrix.toml").write_text(f"""
        vllm = "0.8.5"
        checks = "load"
        [[group]]
        models = {[*UNMENDABLE, "and-a-tied-flag", "gguf"]}
        [[group]]
        models = "gpt2"
        adapters = ["for-llama", "for-gpt2"]
        [[group]]
        models = {{ name = "refused", id = "gpt2", options = {{ seed = 1, max_model_len = 9999 }} }}
    """)
    return compat("run", "matrix.toml", "--device=cpu", cwd=folder)


def first_error(run, **cell):
    return run.findings(run.cell(**cell), severity="error")[0]


@pytest.mark.parametrize("name", UNMENDABLE)
def test_a_change_that_mends_one_of_two_faults_is_not_verified(run, name):
    finding = first_error(run, model=name)
    assert "torch.compile" in finding["message"]
    assert (finding["fix"]["verified"], finding["fix"]["summary"]) == (False, "Rename the tensors.")


def test_two_faults_that_can_both_be_mended_get_one_fix(run):
    fix = first_error(run, model="and-a-tied-flag")["fix"]
    assert fix["verified"]
    assert fix["summary"].startswith('Rename the tensors. Set "tie_word_embeddings": false')


def test_weights_in_gguf_are_not_taken_for_no_weights(run):
    cell = run.cell(model="gguf")
    assert (cell["status"], "GGUF is not checked" in cell["reason"]) == ("untested", True)
    assert "arithmetic" in cell["covered"]


def test_an_adapter_of_another_family_fails_and_its_base_is_named(run):
    assert run.cell(model="gpt2", adapter=None, options={})["status"] == "pass"
    warning, error = run.findings(run.cell(adapter="for-llama"))
    assert (warning["severity"], "owner/llama" in warning["message"]) == ("warning", True)
    assert "which this base does not have" in error["message"]
    assert not error["fix"]["verified"]


def test_a_class_without_lora_needs_a_merge_and_not_a_gpu(run):
    (finding,) = run.findings(run.cell(adapter="for-gpt2"))
    assert "does not support LoRA" in finding["error"]
    assert (finding["fix"]["verified"], finding["fix"]["serve"]) == (True, "vllm serve merged")


@thorough
@pytest.mark.parametrize("release", ["0.8.5", "latest"])
def test_the_same_with_real_weights(compat, folder, release):
    adapters = ["--adapter=for-llama", "--adapter=for-gpt2", "--real-weights"]
    run = compat("run", "--model=gpt2", *adapters, f"--vllm={release}", "--check=load", cwd=folder)
    # The newest release refuses LoRA for the class before it builds a model.
    status = "fail" if release == "0.8.5" else "unsupported"
    assert [run.cell(adapter=name)["status"] for name in ("for-llama", "for-gpt2")] == [status] * 2
    for finding in run.results["findings"]:
        run.assert_reproduces(finding)


def test_a_refusal_gets_the_option_to_leave_out(run):
    cell = run.cell(name="refused")
    assert cell["status"] == "unsupported"
    fix = cell["details"]["fix"]
    assert (fix["verified"], fix["serve"]) == (True, "vllm serve gpt2 --seed 1")


def test_a_stage_is_one_file_and_one_line(compat, root, checkpoint, tmp_path):
    """This adds the stage of CONTRIBUTING.md to a copy of the source."""
    page = (root / "CONTRIBUTING.md").read_text().partition("## Adding a stage")[2]
    pattern = r"(?s)`(stages/\w+\.py)`.*?```python\n(.*?)```\s+Add the line `(.*?)`"
    name, source, line = re.search(pattern, page).groups()
    package = shutil.copytree(root / "compat", tmp_path / "compat") / "vllm_compat/checks/model"
    (package / name).write_text(source)
    order = package / "pipeline.py"
    order.write_text(order.read_text().replace('"files:STAGE",\n', f'"files:STAGE",\n    {line}\n'))
    models = [f"--model={checkpoint(vocab_size=49152, eos_token_id=n)}" for n in (2, 49152)]
    variables = {"PYTHONPATH": str(tmp_path / "compat")}
    run = compat("run", *models, "--vllm=0.5.3", "--check=load", "--device=cpu", env=variables)
    sound, broken = run.results["cells"]
    assert (sound["status"], sound["covered"][0]) == ("pass", "stop-token"), json.dumps(sound)
    assert [finding["name"] for finding in run.findings(broken)] == ["eos_token_id"]
