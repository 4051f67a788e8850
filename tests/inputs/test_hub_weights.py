"""Weights are sampled by range, from a hub on loopback."""

import hashlib
import json
import math
import os
import struct
import subprocess
import sys

import pytest

import loopback
from vllm_compat_worker.weights.hollow import write_safetensors

COMMIT = "c" * 40
CONFIG = json.dumps({"architectures": ["LlamaForCausalLM"]}).encode()
SAMPLE = """
from pathlib import Path
from vllm_compat.checks.model.checkpoint import values
from vllm_compat.runtime.index import http
from vllm_compat.inputs.model_lookup import find_model
from vllm_compat.inputs.weights import Weights
http.RETRY_DELAYS = (0, 0)
weights = Weights(find_model("org/model", Path()))
print(next(values.find_faults(weights, list(weights.tensors.values()), [])).message)
"""


class Handler(loopback.Handler):
    def serve(self):
        hub, name = self.server, self.path.rpartition("/")[2]
        if "/tree/" in self.path:
            listing = [
                {"type": "file", "path": n, "size": len(d), "oid": "1"}
                for n, d in hub.files.items()
            ]
            self.answer(200, json.dumps(listing).encode())
        elif self.path.startswith("/api/"):
            names = [{"rfilename": name} for name in hub.files]
            self.answer(
                200, json.dumps({"id": "org/model", "sha": COMMIT, "siblings": names}).encode()
            )
        elif hub.knows_ranges and "Range" in self.headers:
            start, end = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            hub.sent += end + 1 - start
            self.answer(206, hub.files[name][start : end + 1])
        else:
            self.answer(
                200,
                hub.files[name],
                {"ETag": hashlib.sha1(name.encode()).hexdigest(), "X-Repo-Commit": COMMIT},
            )


@pytest.fixture
def hub(index, tmp_path):
    write_safetensors(tmp_path / "w", {f"{n}.weight": ("F32", (500, 500)) for n in range(10)})
    weights = (tmp_path / "w").read_bytes()[:-4] + struct.pack("<f", math.nan)
    hub = loopback.Server(Handler)
    hub.files = {
        "config.json": CONFIG,
        "tokenizer_config.json": b"{}",
        "model.safetensors": weights,
    }
    hub.knows_ranges, hub.sent = True, 0
    variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    variables |= {"HF_ENDPOINT": hub.address, "HF_HOME": str(tmp_path / "hf")}
    command = [sys.executable, "-c", SAMPLE]
    hub.sample = lambda: subprocess.run(command, env=variables, capture_output=True, text=True)
    with hub.running():
        yield hub


def test_a_few_kilobytes_a_tensor_are_fetched_and_only_once(hub):
    assert "NaN in 9.weight" in hub.sample().stdout
    sent = hub.sent
    assert 0 < sent < 10 * 8192
    hub.failures = [503] * 50
    assert "NaN in 9.weight" in hub.sample().stdout
    assert hub.sent == sent


def test_a_server_that_would_send_the_whole_file_gives_no_verdict(hub):
    hub.knows_ranges = False
    assert "HarnessError: Cannot read the weights of 'org/model'" in hub.sample().stderr
