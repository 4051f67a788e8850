"""Verdicts from the real releases' sources, with nothing installed."""

import pytest

from vllm_compat.triage import model_types

pytestmark = pytest.mark.published


def test_a_removed_keyword(triage, reports):
    run = triage(reports / "removed-keyword.md", "--no-run")
    assert (run.triage["verdict"], run.triage["layer"]) == ("explained", "client")
    assert run.triage["packages"]["vllm"] == "0.8.5.post1"
    assert "vLLM 0.6.2 is the last release that takes `use_beam_search`." in run.reply
    assert run.triage["affected"].startswith("vLLM 0.6.3 to ")
    (finding,) = [f for f in run.results["findings"] if f["id"] == run.triage["finding"]]
    assert (finding["file"], finding["line"]) == ("fastchat/serve/vllm_worker.py", 106)
    (cell,) = run.cells_of_matrix
    assert cell.id == "signature[fschat==0.2.36, vllm 0.8.5.post1]"


def test_a_mismatch_inside_a_client_that_no_release_has(triage, reports):
    run = triage(reports / "own-wrapper.txt")
    assert (run.triage["verdict"], run.triage["layer"]) == ("explained", "client")
    assert "No published release of llamafactory has it" in run.reply
    assert "changing vLLM will not mend it" in run.reply
    assert run.cells_of_matrix


def test_a_clients_release_is_inferred_from_its_frames(triage, reports):
    run = triage(reports / "lm-eval-collect-env.txt", "--no-run")
    assert (run.triage["verdict"], run.triage["packages"]["lm-eval"]) == ("explained", "0.4.9.1")
    assert "vllm.utils.network_utils.get_open_port" in run.triage["fix"]["summary"]
    assert not run.triage["fix"]["verified"]


@pytest.mark.parametrize(
    ("name", "layer", "words"),
    [
        ("own-script-forwarded.txt", "client", "0.9.2 is the last release that takes `device`"),
        ("own-script-attribute.txt", "client", "0.6.2 is the last release that has `use_beam_search`"),
        ("openrlhf-module.txt", "client", "0.10.2 is the last release that has `vllm.worker.worker`"),
        ("own-script-pydantic.txt", "client", "0.15.1 is the last release that takes `normalize`"),
        ("unknown-architecture.txt", "vllm", "0.6.0 is the first release that registers Granite"),
        ("unknown-model-type.txt", "transformers", "transformers 4.51.0 is the first release"),
    ],
)  # fmt: skip
def test_explained(triage, reports, name, layer, words):
    run = triage(reports / name, "--no-run")
    assert (run.triage["verdict"], run.triage["layer"]) == ("explained", layer)
    assert words in run.reply
    assert run.cells_of_matrix


@pytest.mark.parametrize(
    ("name", "old", "new", "verdict"),
    [
        ("shadowed-import.txt", "", "", "not-reproduced"),
        ("own-script-keyword.txt", "0.8.5", "0.5.3", "not-reproduced"),
        ("same-name-elsewhere.txt", "", "", "needs-info"),
        ("unknown-architecture.txt", "'Granite", "'Qwen2", "needs-info"),
        ("unknown-model-type.txt", "qwen3", "qwen2", "needs-info"),
    ],
)
def test_what_the_source_contradicts_is_not_explained(triage, reports, name, old, new, verdict):
    run = triage((reports / name).read_text().replace(old, new), "--no-run")
    assert (run.triage["verdict"], run.triage["layer"]) == (verdict, None)
    assert run.triage["questions"]


def test_no_run_infers_the_release_and_leaves_the_matrix(triage, reports):
    run = triage(reports / "no-versions.txt", "--no-run")
    assert (run.triage["verdict"], run.triage["packages"]) == ("needs-info", {"vllm": "0.8.5"})
    assert {(c.check, c.environment.vllm, c.model.kind) for c in run.cells_of_matrix} == {
        ("load", "0.8.5", "classify"),
        ("pooling", "0.8.5", "classify"),
    }


def test_an_exporters_release_and_template_are_inferred(triage, reports):
    run = triage(reports / "export-without-version.zh.txt", "--no-run")
    assert run.cells_of_matrix[0].template.source == "llamafactory==0.8.3:glm4"


def test_an_option_that_speaks_of_memory_is_no_lack_of_it(triage, reports):
    text = (reports / "own-script-keyword.txt").read_text()
    run = triage(text.replace("use_beam_search", "gpu_memory_utilization"), "--no-run")
    assert run.triage["verdict"] == "explained"


def test_a_release_that_merely_cannot_be_ruled_out_is_not_recommended(triage):
    # From 0.11.1 on, this module's `__getattr__` might give any name.
    error = "AttributeError: module 'vllm.envs' has no attribute 'VLLM_NEVER_WAS'"
    run = triage(f"vllm 0.11.0\n{error}", "--no-run")
    assert run.triage["verdict"] == "explained"
    assert "release that has" not in run.reply


def test_only_a_supported_client_is_ever_run(triage, reports):
    text = (reports / "reward-model.zh.txt").read_text()
    for name, is_run in (("swift", True), ("trl", False)):
        changed = (
            text if is_run else text.replace("ms-swift＝3.4.0", "trl 0.25.0").replace("swift", name)
        )
        cells = triage(changed, "--no-run").cells_of_matrix
        assert any(cell.client and not cell.reads_source for cell in cells) == is_run


def test_a_path_in_a_report_is_never_opened(triage, reports, tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["GemmaForCausalLM"]}')
    text = f"{(reports / 'does-not-reproduce.txt').read_text()}\nvllm serve {tmp_path}"
    assert {cell.model.folder for cell in triage(text, "--no-run").cells_of_matrix} == {None}


@pytest.mark.parametrize(
    ("name", "model_type"),
    [
        ("/data/Qwen2.5-7B-Instruct/checkpoint-120", "qwen2"),
        ("Qwen2.5-VL-7B", "qwen2_5_vl"),
        ("meta-llama/Meta-Llama-3.1-8B", "llama"),
        ("gemma-2b-it", "gemma"),
        ("gemma-2-9b-it", "gemma2"),
        ("/opt/models/output/final", None),
    ],
)
def test_families(name, model_type):
    assert model_types.type_in(name) == model_type
