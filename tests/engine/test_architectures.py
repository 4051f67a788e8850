"""Each kind of miniature gets its verdict, whatever ran before it and beside it."""

import random

import pytest

# No default config of these runs as it is: they need stand-ins, completing or an option.
EXPECTED = {
    "DeepseekV3ForCausalLM": "pass",  # Latent attention, and experts with a routing bias.
    "Gemma2ForCausalLM": "pass",  # Sliding windows.
    "LlavaForConditionalGeneration": "pass",  # Multimodal, on text alone.
    "MistralModel": "pass",  # An embedding model.
    "LlamaForSequenceClassification": "fail",  # 0.8.5 has no place for its head.
    "BambaForCausalLM": "untested",  # State-space kernels.
    "BartForConditionalGeneration": "untested",  # Only a checkpoint has the right tensor names.
    "PaliGemmaForConditionalGeneration": "untested",  # Its prompt is not causal.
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
