import functools
import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
from packaging.version import Version

from vllm_compat.inputs import hub
from vllm_compat.runtime.environments import building
from vllm_compat.runtime.environments.environment import Request
from vllm_compat.runtime.index import projects
from vllm_compat.runtime.index.wheels import RangeFile

# The sizes of a 7B Qwen2 model.
QWEN_7B = {
    "model_type": "qwen2",
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "max_window_layers": 28,
    "rope_theta": 1000000.0,
    "use_sliding_window": False,
    "vocab_size": 152064,
    "pad_token_id": 2,
    "torch_dtype": "bfloat16",
}


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Make a folder with only a config and a real tokenizer."""

    def make(architecture="Qwen2ForCausalLM", **config):
        folder = tmp_path_factory.mktemp("model")
        for name in ("tokenizer.json", "tokenizer_config.json"):
            source = hub.find("HuggingFaceTB/SmolLM2-135M-Instruct").folder() / name
            shutil.copyfile(source, folder / name)
        config = {**QWEN_7B, "architectures": [architecture], **config}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return make


@pytest.fixture(scope="session")
def trl_templates(tmp_path_factory):
    """Make a folder with these of trl's templates."""
    (wheel,) = projects.releases("trl")[Version("1.20.0")].wheels
    archive = zipfile.ZipFile(RangeFile(wheel.url, wheel.size))

    def fetch(*names):
        folder = tmp_path_factory.mktemp("trl")
        for name in names:
            (folder / f"{name}.jinja").write_bytes(archive.read(f"trl/chat_templates/{name}.jinja"))
        return folder

    return fetch


@pytest.fixture(scope="session")
def samples(tmp_path_factory, newest):
    """Run a script of `samples/` under the newest transformers, and return the folder it filled."""

    @functools.cache
    def write(script):
        folder = tmp_path_factory.mktemp(script)
        with building.use(Request(newest), print, "cpu") as environment:
            path = Path(__file__).parent / "samples" / f"{script}.py"
            subprocess.run([environment.python, "-B", path, folder], check=True)
        return folder

    return write
