import json
import re
import subprocess
from pathlib import Path

import pytest

from vllm_compat.checks.model.miniature.tolerance import FLOAT32
from vllm_compat.core import cache
from vllm_compat.runtime.environments import building
from vllm_compat.runtime.environments.environment import Request

SHORT = {"max_position_embeddings": 4096}
ROUTING = {"topk_method": "noaux_tc"}
GLM = {**SHORT, **ROUTING, "scoring_func": "sigmoid", "indexer_rope_interleave": True}
# Its fourth layer attends to what the third one's indexer picked.
GLM |= {"indexer_types": None, "index_topk_freq": 4, "index_skip_topk_offset": 3}
MINIMAX = {**SHORT, "partial_rotary_factor": 0.5, "num_hidden_layers": 2}
MINIMAX |= {
    "layer_types": ["full_attention", "indexed_attention"],
    "mlp_layer_types": ["dense", "sparse"],
}
# Chunks of one prompt then share their steps with the decoding of others.
CHUNKS = {"max_num_batched_tokens": 11}
MODELS = {
    "shared-indexer": {"architecture": "GlmMoeDsaForCausalLM", "config": GLM, "options": CHUNKS},
    "sinks": {"architecture": "HYV4ForCausalLM", "config": SHORT, "options": CHUNKS},
    # Its largest groups have 128 tokens, and its limit is one that the experts reach.
    "compressed": {
        "architecture": "DeepseekV4ForCausalLM",
        "config": {**SHORT, **ROUTING, "swiglu_limit": 1.0},
        "lengths": [5, 126, 270],
        "options": {"max_num_batched_tokens": 50},
    },
    "blocks": {
        "architecture": "MiniMaxM3SparseForConditionalGeneration",
        "config": {"text_config": {**MINIMAX, "swiglu_limit": 1.0}},
        "options": {**CHUNKS, "language_model_only": True},
    },
}


def output_of(release, script, *arguments):
    path = Path(__file__).parent / "samples" / script
    with building.use(Request(release), print, "cpu") as environment:
        command = [environment.python, "-B", path, cache.worker_folder().parent, *arguments]
        ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def test_every_stand_in_agrees_with_its_formula_until_an_error_is_planted():
    folder = cache.worker_folder() / "standins/sparse"
    source = "".join(path.read_text() for path in folder.glob("*.py"))
    kernels = set(re.findall(r"(?ms)^@stand_in\(.*?^def (\w+)", source))
    assert len(kernels) > 20
    assert kernels == set(output_of("0.8.5", "sparse_errors.py").split())


@pytest.fixture(scope="module")
def gaps(newest, tmp_path_factory):
    wrong = {f"{name}-wrong": {**case, "pick_worst": True} for name, case in MODELS.items()}
    cases = json.dumps(MODELS | wrong)
    printed = output_of(newest, "sparse_runs.py", tmp_path_factory.mktemp("sparse"), cases)
    return json.loads(printed.splitlines()[-1])


@pytest.mark.thorough
@pytest.mark.parametrize("name", MODELS)
def test_a_chunked_batch_matches_transformers_only_with_the_right_tokens(gaps, name):
    assert gaps[name] < FLOAT32 / 10
    assert gaps[f"{name}-wrong"] > FLOAT32


@pytest.mark.thorough
def test_a_cell_fails_if_vllm_picks_other_tokens_than_transformers(compat, newest, tmp_path):
    """transformers' indexer always turns neighbouring features, and vLLM's does as it is told."""

    def model(name, interleaved):
        config = {**SHORT, **ROUTING, "scoring_func": "sigmoid"}
        config["indexer_rope_interleave"] = interleaved
        table = ", ".join(f"{key} = {json.dumps(value)}" for key, value in config.items())
        return f'{{ name = "{name}", id = "arch:GlmMoeDsaForCausalLM", config = {{ {table} }} }}'

    matrix = tmp_path / "matrix.toml"
    matrix.write_text(f"""
        vllm = ["{newest}"]
        checks = ["load"]
        models = [{model("sound", True)}, {model("broken", False)}]
    """)
    run = compat("run", matrix, "--device", "cpu")
    assert run.cell(name="sound")["status"] == "pass"
    assert run.findings(run.cell(name="broken"), code="load.wrong-result")
