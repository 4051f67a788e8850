"""Injected cards, since CI has none."""

import ast
import concurrent.futures
import contextlib
import json
import sys
import tempfile
import types

import psutil
import pynvml
import pytest

from vllm_compat.checks.model.engine.model_folder import ModelFolder
from vllm_compat.checks.model.engine.options import engine_options
from vllm_compat.cli import main
from vllm_compat.core.errors import NoUsableGpu
from vllm_compat.inputs.models import Model
from vllm_compat.inputs.trees import release_tree
from vllm_compat.runtime import gpu_workers, gpus
from vllm_compat.runtime.environments.environment import Environment
from vllm_compat.runtime.gpus import GIB, Gpu

T4 = Gpu("T4", "535", (7, 5), 16 * GIB, 12, "GPU-t4", 0)
H100 = Gpu("H100", "580", (9, 0), 80 * GIB, 13, "GPU-h100", 1)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """NVML's answers for a machine with both cards. Change `free` to fill them."""
    state = types.SimpleNamespace(free=lambda card: card.memory)
    answers = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": [T4, H100].__getitem__,
        "nvmlDeviceGetName": lambda card: card.name,
        "nvmlDeviceGetUUID": lambda card: card.uuid,
        "nvmlDeviceGetCudaComputeCapability": lambda card: card.capability,
        "nvmlDeviceGetMemoryInfo": lambda card: types.SimpleNamespace(
            total=card.memory, free=state.free(card)
        ),
        "nvmlSystemGetDriverVersion": lambda: "580",
        "nvmlSystemGetCudaDriverVersion": lambda: 13000,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    gpus.find_gpus.cache_clear()
    yield state
    gpus.find_gpus.cache_clear()


def options_on(card, tmp_path, parameters=0):
    subject = ModelFolder(
        Model("a", "a", tmp_path),
        tmp_path,
        False,
        {"torch_dtype": "bfloat16"},
        parameters=parameters,
    )
    return engine_options(subject, card, [])


@pytest.mark.parametrize(
    ("visible", "names"),
    [
        (None, ["T4", "H100"]),
        ("1,0", ["H100", "T4"]),
        ("GPU-h", ["H100"]),
        ("0,-1,1", ["T4"]),
        ("", None),
        ("7", None),
    ],
)
def test_cuda_visible_devices_is_respected(machine, monkeypatch, visible, names):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = gpus.find_gpus()
    assert (None if isinstance(found, str) else [card.name for card in found]) == names


def test_no_two_engines_hold_one_card(machine):
    def claim():
        with gpu_workers.claim([T4, H100], lambda: False) as card:
            return card

    with concurrent.futures.ThreadPoolExecutor() as pool, gpu_workers.claim([T4], lambda: False):
        assert pool.submit(claim).result() == H100
        with gpu_workers.claim([H100], lambda: False):
            waiting = pool.submit(claim)
            assert concurrent.futures.wait([waiting], 0.5).not_done
        assert waiting.result() == H100


def test_a_worker_sees_only_its_card_and_waits_for_its_memory(machine):
    readings = iter([80, 70, 75, 80, 0])
    machine.free = lambda card: next(readings) * GIB
    worker = gpu_workers.GpuWorker(Environment(sys.executable, "3", {}, False), H100)
    try:
        with worker.job(60) as job:
            variables = psutil.Process(job.pid).environ()
    finally:
        worker.close()
    assert (variables["CUDA_VISIBLE_DEVICES"], next(readings)) == ("1", 0)


@pytest.mark.parametrize(
    ("card", "dtype", "share"), [(T4, "float16", 0.25), (H100, "bfloat16", 0.05)]
)
def test_the_dtype_suits_the_card_and_little_memory_is_taken(machine, tmp_path, card, dtype, share):
    options = options_on(card, tmp_path)
    assert (options["dtype"], options["gpu_memory_utilization"]) == (dtype, share)


def test_too_little_memory_is_no_verdict(machine, tmp_path):
    with pytest.raises(NoUsableGpu, match=r"needs 23\.6 GiB"):
        options_on(T4, tmp_path, parameters=7 * 10**9)
    machine.free = lambda card: 3 * GIB
    with pytest.raises(NoUsableGpu, match=r"can spare 3\.0 GiB"):
        options_on(H100, tmp_path)


@pytest.mark.parametrize(
    ("card", "cuda", "built_for", "words"),
    [
        (T4, "12.4", "sm_70 sm_80", None),
        (H100, "12.1", "sm_80 compute_80", None),
        (T4, "13.0", "sm_75", "driver"),
        (T4, "12.8", "sm_80 sm_90a", "no kernels"),
        (H100, "12.1", "sm_80", "no kernels"),
        (H100, None, "", "without it"),
    ],
)
def test_an_old_driver_or_card_is_named(card, cuda, built_for, words):
    with pytest.raises(NoUsableGpu, match=words) if words else contextlib.nullcontext():
        gpu_workers.require_fit(card, cuda, built_for.split())


@pytest.mark.parametrize(
    ("flag", "status"), [("--device=cuda", "untested"), ("--require-gpu", "error")]
)
def test_a_missing_gpu_skips_unless_it_is_required(
    machine, index, model, monkeypatch, tmp_path, flag, status
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert main(["run", "--model", str(model()), "--check", "load", flag, "--out", "out"]) == 3
    (cell,) = json.loads((tmp_path / "out/results.json").read_text())["cells"]
    assert (cell["status"], "needs a GPU" in cell["reason"]) == (status, True)


@pytest.mark.parametrize("release", ["0.5.3", "0.11.0", "latest"])
def test_real_releases_have_what_the_cuda_path_sets(machine, tmp_path, newest, release):
    tree = release_tree(newest if release == "latest" else release)
    classes = ast.parse(tree.read("vllm/engine/arg_utils.py")).body
    (arguments,) = [node for node in classes if getattr(node, "name", "") == "EngineArgs"]
    fields = {node.target.id for node in arguments.body if isinstance(node, ast.AnnAssign)}
    assert options_on(T4, tmp_path).keys() <= fields
    assert b"VLLM_WORKER_MULTIPROC_METHOD" in tree.read("vllm/envs.py")
