"""Embedders and rerankers are held against real sentence-transformers."""

import pytest
import silent_faults

OLD = "0.8.5"
# For each sample: the finding's name and severity, and whether it has a tried fix.
ON_OLD = {
    "embedder-default-prompt": ("prompts", "warning", True),
    "embedder-dense": ("modules.json", "error", False),
    "embedder-saved-again": ("pooling_mode", "error", True),
    "embedder-shortened": ("truncate_dim", "warning", True),
    "embedder-lower-cased": ("sentence_bert_config.json", "error", True),
    "embedder-reading-further": ("max_seq_length", "warning", True),
    "prompt-not-pooled": ("include_prompt", "error", False),
    "reranker-saved-again": ("activation_fn", "error", True),
}
SOUND = ["embedder-sound", "reranker-sound"]


def run_on(compat, root, release, names):
    models = [f"--model={silent_faults.write(root, name).name}" for name in names]
    return compat("run", *models, "--check", "pooling", "--vllm", release, cwd=root)


@pytest.fixture(scope="module")
def run(compat, tmp_path_factory):
    return run_on(compat, tmp_path_factory.mktemp("sentences"), OLD, [*SOUND, *ON_OLD])


def wrong_results(run, name):
    return run.findings(run.cell(model=name), code="pooling.wrong-result")


@pytest.mark.parametrize("name", SOUND)
def test_a_published_model_passes(run, name):
    cell = run.cell(model=name)
    assert (cell["status"], wrong_results(run, name)) == ("pass", [])
    assert {"tokens", "sentence-transformers"} <= {*cell["covered"]}


@pytest.mark.parametrize("name", ON_OLD)
def test_a_step_that_vllm_takes_otherwise_is_named(run, name):
    (finding,) = wrong_results(run, name)
    assert (finding["name"], finding["severity"], finding["fix"]["verified"]) == ON_OLD[name]


def test_a_step_that_is_left_to_the_caller_comes_with_the_request(run):
    (prompt,), (size,) = (
        wrong_results(run, f"embedder-{n}") for n in ("default-prompt", "shortened")
    )
    assert prompt["fix"]["request"] == {"input": "Find passages that answer: <your text>"}
    assert size["fix"]["request"] == {"dimensions": 128}


@pytest.mark.thorough
@pytest.mark.parametrize("name", ON_OLD)
def test_its_scripts_do_what_they_say(run, name):
    (finding,) = wrong_results(run, name)
    run.assert_reproduces(finding)
    if finding["fix"]["verified"]:
        run.assert_fix_works(finding)


@pytest.mark.thorough
def test_the_newest_release_takes_the_newer_files_and_a_dense_layer(compat, newest, tmp_path):
    names = [*SOUND, "embedder-dense", "embedder-saved-again", "reranker-saved-again"]
    cells = run_on(compat, tmp_path, newest, names).results["cells"]
    assert {(c["status"], "sentence-transformers" in c["covered"]) for c in cells} == {
        ("pass", True)
    }
