import json

import pytest

ONE_LABEL = {"id2label": {"0": "reward"}}


@pytest.fixture(scope="module")
def run(compat, checkpoint, tmp_path_factory):
    qwen2 = json.dumps(str(checkpoint("Qwen2ForSequenceClassification", **ONE_LABEL)))
    qwen3 = checkpoint(
        "Qwen3ForSequenceClassification", model_type="qwen3", head_dim=128, **ONE_LABEL
    )
    qwen3 = json.dumps(str(qwen3))
    matrix = tmp_path_factory.mktemp("matrix") / "rewards.toml"
    matrix.write_text(f"""
        [[group]]
        vllm = ["0.8.5", "latest"]
        models = {{ name = "one", id = {qwen2} }}

        [[group]]
        vllm = "0.8.5"
        models = [
            {{ name = "three", id = {qwen2}, config = {{ num_labels = 3 }} }},
            {{ name = "raw", id = {qwen2}, options = {{ override_pooler_config = {{ softmax = false }} }} }},
            {{ name = "twin", id = {qwen3} }},
            {{ name = "states", id = {qwen3}, options = {{ task = "reward" }} }},
            {{ name = "embedder", id = "sentence-transformers/all-MiniLM-L6-v2" }},
            {{ name = "refused", id = "arch:BertModel", pooling_params = {{ dimensions = 32 }} }},
        ]

        [[group]]
        vllm = "0.8.5"
        config = {{ is_matryoshka = true }}
        models = [
            {{ name = "nested", id = "arch:BertModel", pooling_params = {{ dimensions = 32 }} }},
            {{ name = "too wide", id = "arch:BertModel", pooling_params = {{ dimensions = 9999 }} }},
        ]
    """)
    return compat("run", matrix, "--device", "cpu")


def pooling(run, name, release="0.8.5"):
    return run.cell(name=name, check="pooling", vllm=release)


def test_a_softmax_over_one_label_is_a_wrong_result(run):
    assert run.status == 1
    (finding,) = run.findings(pooling(run, "one"), severity="error")
    assert (finding["code"], finding["vllm"]) == ("pooling.wrong-result", ["0.8.5"])
    assert "1.0 for every input" in finding["message"]
    run.assert_reproduces(finding)


@pytest.mark.thorough
def test_the_reproduction_passes_once_the_fault_is_gone(run, newest):
    (finding,) = run.findings(pooling(run, "one"), severity="error")
    ran = run.reproduce(finding, run.python(newest))
    assert ran.returncode == 0, ran.stderr


def test_a_sigmoid_keeps_the_information(run, newest):
    cell = pooling(run, "one", newest)
    assert (cell["status"], "sigmoid" in cell["reason"]) == ("pass", True)


@pytest.mark.thorough
def test_a_release_in_between_takes_the_sigmoid_too(compat):
    model = ["--model=arch:Qwen2ForSequenceClassification", "--config=num_labels=1"]
    cell = compat("run", *model, "--vllm=0.11.0", "--device=cpu").cell(check="pooling")
    assert (cell["status"], "sigmoid" in cell["reason"]) == ("pass", True)


def test_a_clear_refusal_of_a_generation_request_is_no_finding(run, newest):
    assert run.findings(pooling(run, "one", newest), code="pooling.crash") == []


def test_white_space_that_is_grouped_otherwise_only_warns(run, newest):
    """transformers 5 gives every Qwen2 model the rules of Qwen's tokenizer, and this has SmolLM2's."""
    (finding,) = run.findings(pooling(run, "one", newest))
    assert (finding["code"], finding["severity"]) == ("tokens.differ", "warning")


@pytest.mark.parametrize(
    ("name", "form"), [("three", "softmax"), ("raw", "logits"), ("embedder", "mean")]
)
def test_controls_pass(run, name, form):
    cell = pooling(run, name)
    assert (cell["status"], form in cell["reason"]) == ("pass", True), cell


def test_a_head_that_the_release_lacks_is_a_load_crash(run):
    cell = run.cell(name="twin", check="load")
    (finding,) = run.findings(cell)
    assert (cell["status"], finding["code"], finding["layer"]) == ("fail", "load.crash", "vllm")
    assert "'score'" in finding["error"]
    run.assert_reproduces(finding)


def test_hidden_states_in_place_of_a_score_are_a_wrong_result(run):
    (finding,) = run.findings(pooling(run, "states"), severity="error")
    assert (finding["code"], "shape" in finding["message"]) == ("pooling.wrong-result", True)


def test_one_cause_is_one_finding(run):
    crashes = [f for f in run.results["findings"] if "dimensions" in f["error"]]
    assert len(crashes) == 1
    assert crashes[0]["id"] in set(pooling(run, "one")["findings"]) & set(
        pooling(run, "three")["findings"]
    )


@pytest.mark.parametrize(
    ("name", "flags"), [("one", ""), ("twin", "--task classify "), ("states", "--task classify ")]
)
def test_the_search_finds_a_fix_that_gives_the_logit(run, name, flags):
    (finding,) = run.findings(pooling(run, name), severity="error")
    assert finding["fix"]["serve"].endswith(
        f"""{flags}--override-pooler-config '{{"softmax": false}}'"""
    )
    assert "(logits)" in finding["fix"]["summary"]
    if name == "twin":
        run.assert_fix_works(finding)


def test_explored_requests_that_are_refused_or_right_give_no_finding(run, newest):
    cell = pooling(run, "one", newest)
    assert cell["details"]["requests"] > 10
    assert not [finding for finding in run.findings(cell) if "request" in finding["details"]]


def test_a_width_that_cannot_be_given_is_a_warning_until_the_matrix_asks_for_it(run):
    (explored,) = run.findings(pooling(run, "nested"), code="pooling.wrong-result")
    assert (explored["severity"], list(explored["details"]["request"])) == (
        "warning",
        ["dimensions"],
    )
    run.assert_reproduces(explored)
    (asked,) = run.findings(pooling(run, "too wide"), severity="error")
    assert asked["details"]["request"] == {"dimensions": 9999}


def test_a_request_of_the_matrix_that_is_refused_is_unsupported(run):
    assert pooling(run, "nested")["status"] == "pass"
    assert pooling(run, "refused")["status"] == "unsupported"
