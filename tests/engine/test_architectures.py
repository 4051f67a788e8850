"""Each kind of miniature gets its verdict, whatever ran before it and beside it."""

import json
import random

import pytest

from vllm_compat_worker.weights.hollow import write_safetensors

# No default config of these runs as it is: they need stand-ins, completing or an option.
EXPECTED = {
    "DeepseekV3ForCausalLM": "pass",  # Latent attention, and experts with a routing bias.
    "Gemma2ForCausalLM": "pass",  # Sliding windows.
    "LlavaForConditionalGeneration": "pass",  # Multimodal, on text alone.
    "MistralModel": "pass",  # An embedding model.
    "LlamaForSequenceClassification": "fail",  # 0.8.5 has no place for its head.
    "BartForConditionalGeneration": "untested",  # Only a checkpoint has the right tensor names.
    "PaliGemmaForConditionalGeneration": "untested",  # Its prompt is not causal.
}

COMPLETED = (
    "HYV3ForCausalLM",  # vLLM has another name for a size.
    "HrmTextForCausalLM",  # One stack runs several times, and its prompt is not causal.
    "MiMoV2FlashForCausalLM",  # Its sliding layers have heads of their own.
    "Qwen3VLMoeForConditionalGeneration",  # Checkpoints have its experts transposed.
)
OWN_CODE = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "auto_map": {"AutoModelForCausalLM": "modeling_own.DeepseekV3ForCausalLM"},
    "model_type": "deepseek_v3",
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "first_k_dense_replace": 1,
    "vocab_size": 512,
}


def verdicts(compat, names, jobs):
    models = [argument for name in names for argument in ("--model", f"arch:{name}")]
    run = compat("run", *models, "--vllm", "0.8.5", "--check", "load", "--jobs", jobs)
    keys = ("status", "reason", "findings", "details")
    return {cell["model"][5:]: {key: cell[key] for key in keys} for cell in run.results["cells"]}


@pytest.fixture(scope="module")
def in_order(compat):
    return verdicts(compat, EXPECTED, jobs=1)


def test_each_kind_of_architecture_gets_its_verdict(in_order):
    assert {name: cell["status"] for name, cell in in_order.items()} == EXPECTED


@pytest.mark.thorough
def test_order_and_the_number_of_workers_change_nothing(compat, in_order):
    shuffled = random.Random(1).sample(list(EXPECTED), len(EXPECTED))
    assert shuffled != list(EXPECTED)
    assert verdicts(compat, shuffled, jobs=2) == in_order


@pytest.mark.thorough
def test_a_class_that_transformers_spells_otherwise_is_the_reference(compat):
    """transformers calls it Phimoe. vLLM loads the bias of its head, and never adds it."""
    (cell,) = verdicts(compat, ["PhiMoEForCausalLM"], jobs=1).values()
    assert cell["status"] == "fail"
    assert "log-probabilities" in cell["reason"]


@pytest.mark.thorough
def test_completed_default_configs_agree_with_transformers(compat, newest):
    models = [argument for name in COMPLETED for argument in ("--model", f"arch:{name}")]
    run = compat("run", *models, "--vllm", newest, "--check", "load", "--jobs", 1)
    assert [cell["status"] for cell in run.results["cells"]] == ["pass"] * len(COMPLETED)


@pytest.mark.thorough
def test_what_only_the_cpus_backends_do_is_no_fault(compat):
    """Here the encoder would be causal, and Mamba's state comes without an axis for heads."""
    models = ["--model=arch:EmbeddingGemma2Model", "--model=arch:MambaForCausalLM"]
    run = compat("run", *models, "--vllm=0.33.0", "--check=load", "--check=pooling")
    assert [cell["status"] for cell in run.results["cells"]] == ["pass"] * 3


@pytest.mark.thorough
def test_transformers_class_is_the_reference_only_for_the_same_model(compat, newest, tmp_path):
    changes = {
        "same": {},
        "renamed": {"model_type": "kimi_k2"},  # Only vLLM knows this type.
        "other": {"scoring_func": "softmax"},  # transformers would use a sigmoid all the same.
    }
    models = []
    for name, change in changes.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps({**OWN_CODE, **change}))
        models += ["--model", tmp_path / name]
    run = compat("run", *models, "--vllm", newest, "--check", "load", "--jobs", 1)
    statuses = {cell["model"].rpartition("/")[2]: cell["status"] for cell in run.results["cells"]}
    assert statuses == {"same": "pass", "renamed": "pass", "other": "untested"}


def test_a_model_that_transformers_lacks_passes_only_in_part_and_only_if_it_runs(compat, newest):
    models = ["--model=arch:MiniCPMForCausalLM", "--model=arch:ExaoneForCausalLM"]
    run = compat("run", *models, "--vllm", newest, "--check", "load")
    cell = run.cell(model="arch:MiniCPMForCausalLM")
    assert cell["status"] == "pass"
    assert {"full-size-build", "uncompared-run"} <= set(cell["covered"])
    assert "arithmetic" in [gap["name"] for gap in cell["not_covered"]]
    assert "arithmetic" not in cell["covered"]
    # vLLM leaves this one to the checkpoint's own code, so there is nothing to run.
    assert run.cell(model="arch:ExaoneForCausalLM")["status"] == "untested"
    broken = compat("run", models[0], "--config=scale_emb=null", "--vllm", newest, "--check=load")
    assert broken.results["cells"][0]["status"] == "untested"


def test_the_weights_of_a_model_that_transformers_lacks_must_load(compat, checkpoint):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 49152}
    skips = {**{f"bskcn_{n}": [] for n in range(1, 5)}, "bskcn_tv": [0.9, 0.8]}
    parts = [f"self_attn.{x}_proj" for x in "qkvo"] + [
        f"mlp.{x}_proj" for x in ("up", "gate", "down")
    ]
    shapes = {f"model.layers.0.{part}": [128, 128] for part in parts}
    shapes |= {f"model.layers.0.{x}_layernorm": [128] for x in ("input", "post_attention")}
    shapes |= {"model.norm": [128], "model.embed_tokens": [49152, 128], "lm_head": [49152, 128]}
    models = []
    for left_out in (None, "model.layers.0.mlp.up_proj"):
        folder = checkpoint("SolarForCausalLM", model_type="llama", **sizes, **skips)
        tensors = {
            f"{name}.weight": ("BF16", shape) for name, shape in shapes.items() if name != left_out
        }
        write_safetensors(folder / "model.safetensors", tensors)
        models.append(f"--model={folder}")
    whole, lacking = compat("run", *models, "--vllm=0.8.5", "--check=load").results["cells"]
    assert (whole["status"], lacking["status"]) == ("pass", "untested"), whole["reason"]
    assert "in doubt" in lacking["reason"]
    assert {"full-size-load", "uncompared-run"} <= {*whole["covered"]}


@pytest.mark.thorough
def test_two_faults_of_an_old_release_are_told_by_their_causes(compat):
    """0.5.3 scales the rotations of any config with 131,072 positions, as if it were Llama 3.1's."""
    models = ["--model=arch:MistralForCausalLM", "--model=arch:JambaForCausalLM"]
    run = compat("run", *models, "--vllm=0.5.3", "--check=load")
    assert "log-probabilities" in run.cell(model="arch:MistralForCausalLM")["reason"]
    assert "needs a further package" in run.cell(model="arch:JambaForCausalLM")["reason"]
    shorter = "--config=max_position_embeddings=32768"
    control = compat("run", models[0], shorter, "--vllm=0.5.3", "--check=load")
    assert control.results["cells"][0]["status"] == "pass"


@pytest.mark.thorough
def test_answers_that_vary_between_equal_requests_are_not_blamed_on_our_processor(compat):
    """On the first engine, Gemma 3 passes its scale to attention as a rate of dropout."""
    (cell,) = verdicts(compat, ["Gemma3ForConditionalGeneration"], jobs=1).values()
    assert (cell["status"], len(cell["findings"])) == ("pass", 1)


def test_a_model_that_imports_a_kernel_compiler_runs_in_a_light_environment(compat, newest):
    run = compat("run", "--model=arch:KimiLinearForCausalLM", "--vllm", newest, "--check=load")
    (cell,) = run.results["cells"]
    assert (cell["status"], "arithmetic" in cell["covered"]) == ("pass", True), cell["reason"]


@pytest.mark.thorough
def test_one_turned_choice_of_experts_does_not_hide_a_fault_of_rope(compat):
    """0.11.0 does not read YaRN's `truncate`."""
    run = compat("run", "--model=arch:GptOssForCausalLM", "--vllm=0.11.0", "--check=load")
    assert "at positions up to" in run.cell()["reason"]
