"""Weights are sampled by range, from a hub on loopback."""

import math
import struct

import pytest

from vllm_compat_worker.weights.hollow import write_safetensors

SAMPLE = """
weights = Weights(find_model("org/model", Path()))
sampled = weights.prepare_samples(list(weights.tensors.values()))
print({s.name: [data for _, data in weights.values(s)][-1][-4:] for s in sampled}["9.weight"])
"""
NAN = struct.pack("<f", math.nan)


@pytest.fixture
def hub(index, mock_hub, tmp_path):
    write_safetensors(tmp_path / "w", {f"{n}.weight": ("F32", (500, 500)) for n in range(10)})
    weights = (tmp_path / "w").read_bytes()[:-4] + NAN
    config = {"architectures": ["LlamaForCausalLM"]}
    mock_hub.publish({"config.json": config, "model.safetensors": weights})
    return mock_hub


def test_a_few_kilobytes_a_tensor_are_fetched_and_only_once(hub):
    assert hub.python(SAMPLE).stdout == f"{NAN}\n"
    sent = hub.range_bytes
    assert 0 < sent < 10 * 8192
    hub.failures = [503] * 50
    assert hub.python(SAMPLE).stdout == f"{NAN}\n"
    assert hub.range_bytes == sent


def test_a_server_that_would_send_the_whole_file_gives_no_verdict(hub):
    hub.has_ranges = False
    assert "HarnessError: Cannot read the weights of 'org/model'" in hub.python(SAMPLE).stderr
