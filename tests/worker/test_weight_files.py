"""Reading weight files on the host, which has no torch."""

import io
import json
import math
import os
import pickle
import struct
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_compat.checks.model.checkpoint import file_causes
from vllm_compat.checks.model.stages.weights import find_faults
from vllm_compat.inputs.models import Model
from vllm_compat.inputs.weights import Weights
from vllm_compat_worker.weights.formats import DamagedFile, Tensor, read_contents
from vllm_compat_worker.weights.hollow import write_safetensors
from vllm_compat_worker.weights.values import first_non_finite, windows

SHARDS = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
INDEX = "model.safetensors.index.json"


@pytest.fixture
def weights(model):
    def of(files, index=None, shape=(4, 4), **fields):
        folder = model()
        for name in files:
            write_safetensors(folder / name, {f"{name}.weight": ("F32", shape)})
        if index:
            (folder / INDEX).write_text(json.dumps({"weight_map": dict(enumerate(index))}))
        return Weights(Model("m", "m", folder, **fields))

    return of


@pytest.mark.parametrize(
    ("files", "index", "own", "lacking"),
    [
        ([*SHARDS, "old.safetensors"], SHARDS, SHARDS, None),
        ([*SHARDS, "model.safetensors"], SHARDS, SHARDS, None),
        (["model.safetensors"], SHARDS, ["model.safetensors"], None),
        (["model.safetensors", "._model.safetensors"], None, ["model.safetensors"], None),
        (SHARDS, SHARDS[:2], SHARDS, None),
        (SHARDS[:2], SHARDS, SHARDS, SHARDS[2]),
        (SHARDS[1:], None, SHARDS, SHARDS[0]),
        ([*SHARDS, "model-00001-of-00002.safetensors"], None, SHARDS, None),
        (["w-0-of-2.safetensors", "w-1-of-2.safetensors"], None, None, None),
        (["w-0-of-1.safetensors", "w-1-of-1.safetensors"], None, None, None),
    ],
)
def test_the_files_that_a_checkpoint_was_saved_as(weights, files, index, own, lacking):
    found = weights(files, index)
    assert found.own_files == (own or files)
    cause = file_causes.damage(found)
    assert (cause and cause.name) == lacking


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data[:-1], "cut off"),
        (lambda data: data[:20], "inside its header"),
        (lambda data: data + b"\0", "too long"),
        (lambda data: b"", "empty"),
        (lambda data: b"<!doctype html><title>Log in</title>", "not a safetensors"),
        (lambda data: data.replace(b"[4, 4]", b"[4, 5]"), "contradicts"),
    ],
)
def test_a_damaged_file_says_how(tmp_path, change, words):
    write_safetensors(tmp_path / "w", {"w": ("F32", (4, 4))})
    data = (tmp_path / "w").read_bytes()
    assert read_contents(io.BytesIO(data), ".safetensors").tensors["w"].shape == (4, 4)
    with pytest.raises(DamagedFile, match=words):
        read_contents(io.BytesIO(change(data)), ".safetensors")


def test_a_pickles_code_is_named_and_not_run(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"hook": Maker()}))
    contents = read_contents(file, "pytorch_model.bin")
    assert (contents.other_keys, contents.imports) == (["hook"], [f"{os.name}.mkdir"])
    assert not (tmp_path / "ran").exists()


@given(st.binary(max_size=200), st.sampled_from([b"", b"PK\x03\x04", b"\x80\x02"]))
def test_any_bytes_are_a_damaged_pickle(data, opening):
    with pytest.raises(DamagedFile):
        read_contents(io.BytesIO(opening + data), "pytorch_model.bin")


@given(
    st.sampled_from([("F16", "e"), ("F32", "f"), ("F64", "d")]), st.binary(min_size=8, max_size=8)
)
def test_a_value_is_found_exactly_when_it_is_not_finite(kind, data):
    for sample in (data, data[:-2] + b"\xff\x7f", bytes(6) + b"\xf0\x7f"):
        numbers = [number for (number,) in struct.iter_unpack(f"<{kind[1]}", sample)]
        assert (first_non_finite(sample, kind[0]) is None) == all(map(math.isfinite, numbers))


@given(st.integers(0, 10**12), st.integers(2, 9))
def test_samples_are_bounded_and_reach_both_ends(count, parts):
    spans = windows(Tensor("BF16", (count,), 100, 2 * count), parts, 64)
    assert sum(size for _, size in spans) <= parts * 128
    assert (spans[0][0], sum(spans[-1])) == (100, 100 + 2 * count)


@pytest.mark.parametrize("real_weights", [False, True])
def test_only_real_weights_are_read_whole(weights, real_weights):
    found = weights(["model.safetensors"], shape=(40_000, 1000), real_weights=real_weights)
    with open(found.folder / "model.safetensors", "r+b") as file:
        file.seek(-18_800_000, os.SEEK_END)  # Between the last two samples.
        file.write(struct.pack("<f", math.nan))
    faults = find_faults(found, list(found.tensors.values()))
    assert [fault.severity for fault in faults] == ["error" if real_weights else "warning"]


@pytest.mark.parametrize("name", [INDEX, SHARDS[0], "adapter_model.safetensors"])
def test_a_verdict_depends_on_every_file_that_is_read(weights, name):
    folder = weights(SHARDS, SHARDS).folder
    before = Model("m", "m", folder).fingerprint
    assert Model("m", "m", folder).fingerprint == before
    (folder / name).write_text("{}")
    assert Model("m", "m", folder).fingerprint != before
