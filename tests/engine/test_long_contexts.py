"""Faults that short prompts do not show, and their sound twins, on real vLLM."""

import json

import pytest

SMALL = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "hidden_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "intermediate_size": 256,
    "vocab_size": 512,
    "rope_theta": 1e6,
    "max_position_embeddings": 131072,
    "transformers_version": "4.51.3",
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
MISTRAL = {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
CONFIGS = {
    "yarn": {"rope_scaling": YARN},
    # 0.8.5 always rounds the ends of YaRN's ramp, which moves only the slow rotations.
    "unrounded-yarn": {
        "rope_scaling": {**YARN, "truncate": False},
        "transformers_version": "4.56.2",
    },
    "dynamic": {"rope_scaling": {"rope_type": "dynamic", "factor": 1.0}},
    "longrope": {
        "architectures": ["Phi3ForCausalLM"],
        "model_type": "phi3",
        "pad_token_id": 1,
        "original_max_position_embeddings": 4096,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 64, "long_factor": [9.0] * 64},
    },
    "window": {**MISTRAL, "sliding_window": 4096},
    # vLLM applies the key to any model, and transformers' Llama has no window.
    "window-in-llama": {**LLAMA, "sliding_window": 4096},
    "overstated-length": {"max_position_embeddings": 2048, "model_max_length": 4096},
    "no-class": {
        "architectures": ["SolarForCausalLM"],
        "model_type": "llama",
        **{f"bskcn_{n}": [] for n in range(1, 5)},
        "bskcn_tv": [0.9, 0.8],
    },
}
thorough = pytest.mark.thorough


@pytest.fixture(scope="module")
def judge(compat, tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    for name, changes in CONFIGS.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps({**SMALL, **changes}))

    def run(*names, release="0.8.5", more=()):
        models = [f"--model={name}" for name in names]
        arguments = *models, *more, f"--vllm={release}", "--check=load", "--device=cpu"
        return compat("run", *arguments, cwd=folder)

    return run


@pytest.fixture(scope="module")
def old(judge):
    return judge("yarn", "dynamic", "longrope", "window", "window-in-llama", "no-class")


def error_of(run, name):
    (finding,) = run.findings(run.cell(model=name), severity="error")
    return finding


@pytest.mark.parametrize("name", ["yarn", "longrope", "window"])
def test_sound_models_are_compared_near_their_last_position(old, name):
    cell = old.cell(model=name)
    assert cell["status"] == "pass"
    assert {"config", "long-context"} <= set(cell["covered"])
    reached = cell["details"]["long_context"]
    assert 130_000 < reached["last_position"] < reached["max_model_len"] == 131_072
    assert reached["window"] == (name == "window")


def test_a_window_that_only_vllm_applies_is_found(old):
    finding = error_of(old, "window-in-llama")
    assert (finding["code"], finding["name"]) == ("load.wrong-result", "sliding_window")


def test_what_cannot_be_compared_is_not_counted_as_covered(old):
    cell = old.cell(model="dynamic")
    assert "long-context" not in cell["covered"]
    (gap,) = [gap for gap in cell["not_covered"] if gap["name"] == "long-context"]
    assert gap["reason"].startswith("Rope at long positions was not compared")


def test_without_a_class_to_compare_with_the_pass_is_partial(old):
    cell = old.cell(model="no-class")
    gaps = {gap["name"]: gap["reason"] for gap in cell["not_covered"]}
    assert (cell["status"], "uncompared-run" in cell["covered"]) == ("pass", True)
    assert {"arithmetic", "long-context"} <= gaps.keys() - {*cell["covered"]}
    assert "--trust-remote-code" in gaps["arithmetic"]


@thorough
def test_a_window_is_reproduced(old):
    old.assert_reproduces(error_of(old, "window-in-llama"))


@thorough
def test_rope_that_is_misread_only_at_long_positions(judge, newest):
    run = judge("unrounded-yarn")
    finding = error_of(run, "unrounded-yarn")
    assert (finding["code"], finding["name"]) == ("load.wrong-result", "rope_scaling")
    assert finding["message"].startswith("Short prompts are right")
    run.assert_reproduces(finding)
    # The release's own transformers rounds too, so its backend is no fix.
    assert "model_impl" not in json.dumps(finding["fix"])
    cell = judge("unrounded-yarn", release=newest).cell(model="unrounded-yarn")
    assert cell["status"] == "pass"
    assert cell["details"]["long_context"]["chunked_prefill"]


@thorough
def test_a_length_past_the_table_of_rotations(judge):
    run = judge("overstated-length", more=["--option=max_model_len=4096"])
    finding = error_of(run, "overstated-length")
    assert "has rotations for only 2,048" in finding["message"]
    run.assert_reproduces(finding)


@thorough
def test_options_that_fit_only_a_short_context(judge):
    small = "--option=max_num_batched_tokens=128"
    refused = judge("yarn", more=[small, "--option=enable_chunked_prefill=false"]).cell()
    assert refused["status"] == "unsupported"
    assert "131072" in refused["reason"]
    # On a GPU, this release would switch chunked prefill on.
    unsure = judge("yarn", more=[small]).cell()
    assert unsure["status"] == "untested"
    assert "--for-gpu" in unsure["reason"]


@thorough
def test_what_only_our_sizes_would_magnify_or_cause_is_no_failure(judge, newest):
    one_more, follows_the_length, chunked = (
        "arch:Cohere2ForCausalLM",
        "arch:CohereCompassForConditionalGeneration",
        "arch:Llama4ForCausalLM",
    )
    run = judge(one_more, follows_the_length, chunked, release=newest)
    for cell in run.results["cells"]:
        assert (cell["status"], "long-context" in cell["covered"]) == ("pass", True), cell
    (warning,) = run.findings(run.cell(model=one_more))
    assert "one token longer" in warning["message"]


@thorough
def test_a_wrong_rotation_is_not_put_down_to_chunked_prefill(compat):
    """0.11.0 rounds YaRN's range although this config says not to. Short prompts hardly show it."""
    run = compat(
        "run", "--model=arch:GptOssForCausalLM", "--vllm=0.11.0", "--check=load", "--device=cpu"
    )
    (finding,) = run.findings(run.cell(), severity="error")
    assert (finding["name"], "at positions up to" in finding["message"]) == ("rope_scaling", True)
