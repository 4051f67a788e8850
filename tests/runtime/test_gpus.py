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

from vllm_compat.checks.model.miniature import client_run, running, trial
from vllm_compat.checks.model.miniature.folder import ModelFolder
from vllm_compat.checks.model.miniature.options import engine_options
from vllm_compat.checks.workspace import Workspace
from vllm_compat.cli import main
from vllm_compat.core.crash import Crash, Frame
from vllm_compat.core.errors import NoUsableGpu
from vllm_compat.core.settings import Settings
from vllm_compat.inputs.models import Model
from vllm_compat.inputs.trees import release_tree
from vllm_compat.runtime import gpu_workers, gpus
from vllm_compat.runtime.environments.environment import Environment
from vllm_compat.runtime.gpus import GIB, Gpu
from vllm_compat_worker.weights.hollow import write_safetensors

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


def subject_in(folder, parameters=0, config=None, **own):
    config = {"torch_dtype": "bfloat16", **(config or {})}
    return ModelFolder(
        Model("a", "a", folder, options=own), folder, False, config, parameters=parameters
    )


def options_on(card, tmp_path, parameters=0, config=None, **own):
    return engine_options(subject_in(tmp_path, parameters, config, **own), card, list(own))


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
    ("card", "dtype", "share"), [(T4, "float16", 0.44), (H100, "bfloat16", 0.09)]
)
def test_the_dtype_suits_the_card_and_little_memory_is_taken(machine, tmp_path, card, dtype, share):
    options = options_on(card, tmp_path)
    assert (options["dtype"], options["gpu_memory_utilization"]) == (dtype, share)


def test_too_little_memory_is_no_verdict(machine, tmp_path):
    with pytest.raises(NoUsableGpu, match=r"needs 21\.3 GiB"):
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
@pytest.mark.published
def test_real_releases_have_what_the_cuda_path_sets(machine, tmp_path, newest, release):
    tree = release_tree(newest if release == "latest" else release)
    classes = ast.parse(tree.read("vllm/engine/arg_utils.py")).body
    (arguments,) = [node for node in classes if getattr(node, "name", "") == "EngineArgs"]
    fields = {node.target.id for node in arguments.body if isinstance(node, ast.AnnAssign)}
    assert options_on(T4, tmp_path).keys() <= fields
    assert b"VLLM_WORKER_MULTIPROC_METHOD" in tree.read("vllm/envs.py")


def taken(options):
    return options["gpu_memory_utilization"] * H100.memory


def test_the_share_holds_float32_weights_and_a_long_context(machine, tmp_path):
    assert taken(options_on(H100, tmp_path, 7 * 10**9, dtype="float32")) > 28e9 + GIB
    sizes = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32}
    assert taken(options_on(H100, tmp_path, 0, sizes, max_model_len=32768)) > 17 * GIB


def test_the_share_holds_real_weights_that_transformers_cannot_count(machine, tmp_path):
    write_safetensors(tmp_path / "model.safetensors", {"weight": ("I8", [20 * GIB])})
    subject = ModelFolder(Model("a", "a", tmp_path, real_weights=True), tmp_path, False)
    assert taken(engine_options(subject, H100, [])) > 21 * GIB


def test_a_client_gets_room_for_its_larger_batches(machine, tmp_path):
    subject = subject_in(tmp_path, config={"vocab_size": 152064})
    own = engine_options(subject, H100, [])
    assert taken(client_run.options_for_clients(subject, own, H100)) > taken(own) + 5 * GIB


def test_a_card_compiles_and_sizes_its_cache_as_for_the_user(machine, tmp_path):
    graphs, eager = options_on(H100, tmp_path), options_on(H100, tmp_path, enforce_eager=True)
    assert graphs.keys() == {"dtype", "max_model_len", "max_num_seqs", "gpu_memory_utilization"}
    assert taken(graphs) > taken(eager) + 2 * GIB
    assert {"enforce_eager", "num_gpu_blocks_override"} < options_on(None, tmp_path).keys()


@pytest.mark.parametrize(
    ("served", "chosen"),
    [
        ("float32", ["float32"] * 2),
        ("float16", ["float16"] * 2),
        ("bfloat16", ["float16", "bfloat16"]),
    ],
)
def test_the_dtype_is_the_releases_unless_the_card_lacks_it(machine, tmp_path, served, chosen):
    subject = subject_in(tmp_path)
    subject.served_dtype = served
    assert [engine_options(subject, c, [])["dtype"] for c in (T4, H100)] == chosen


@pytest.mark.parametrize(("place", "tries"), [("_initialize_kv_caches", 1), ("load_model", 0)])
def test_a_cache_without_room_is_tried_again_beside_the_others(
    machine, monkeypatch, tmp_path, place, tries
):
    machine.free = lambda card: card.memory - 30 * GIB
    subject, shares = subject_in(tmp_path), []
    first = trial.Trial(
        Workspace(None, Settings(), H100), subject, engine_options(subject, H100, [])
    )
    first.start_crash = Crash(
        "ValueError", "no room", frames=[Frame("vllm.v1", "core.py", 1, place, "")]
    )
    monkeypatch.setattr(running, "_run", lambda retry: shares.append(taken(retry.options)))
    running._with_room_beside_others(first)
    assert shares == [pytest.approx(taken(first.options) + 30 * GIB, abs=GIB)] * tries


@pytest.mark.parametrize("visible", [None, "0,1"])
def test_a_lost_card_does_not_cost_the_others(machine, monkeypatch, visible):
    def handle(index):
        if index == 0:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return H100

    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", handle)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [(card.name, card.index) for card in gpus.find_gpus()] == [("H100", 1)]
