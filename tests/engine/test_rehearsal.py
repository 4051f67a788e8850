"""Rehearsals for a named card, on each release's real CUDA platform."""

import contextlib
import json
import re

import pytest
from hollow import add_weights

from vllm_compat.checks.context import Context
from vllm_compat.checks.model.miniature import options as our_options
from vllm_compat.checks.model.miniature.assembly import lay_out
from vllm_compat.cli import main
from vllm_compat.core.settings import Settings
from vllm_compat.inputs.models import PLAIN_MODEL, Model
from vllm_compat.run import scheduling
from vllm_compat.runtime import gpus
from vllm_compat.runtime.cards import find_card
from vllm_compat.runtime.environments.environment import Request
from vllm_compat_worker import protocol

STABLE, QWEN = "arch:StableLmForCausalLM", "arch:Qwen2ForCausalLM"
MATRIX = """
checks = "load"
[[group]]
models = "{stable}"
[[group]]
gpus = "a100"
models = [
    "{stable}",
    "{qwen}",
    {{ id = "{large}", name = "one" }},
    {{ id = "{large}", name = "four", options = {{ tensor_parallel_size = 4 }} }},
]
"""
THOROUGH = """
checks = "load"
[[group]]
gpus = ["t4", "a100"]
models = [{{ id = "{qwen}", name = "half", options = {{ dtype = "bfloat16" }} }}]
[[group]]
gpus = "a100"
models = [
    {{ id = "{qwen}", name = "three", options = {{ tensor_parallel_size = 3 }} }},
    {{ id = "{large}", name = "one" }},
    {{ id = "{large}", name = "four", options = {{ tensor_parallel_size = 4 }} }},
    {{ id = "{large}", name = "stages", options = {{ pipeline_parallel_size = 3 }} }},
    {{ id = "{large}", name = "offloaded", options = {{ cpu_offload_gb = 80 }} }},
    {{ id = "{qwen}", name = "uneven", config = {{ intermediate_size = 22018 }}, options = {{ tensor_parallel_size = 4 }} }},
    "arch:BertModel",
    {{ id = "arch:BloomForCausalLM", name = "alibi", config = {{ hidden_size = 512 }} }},
]
"""
SMALL_BATCH = """
checks = "load"
[[group]]
gpus = "a100"
options = {{ max_num_seqs = 8, max_num_batched_tokens = 512, enforce_eager = true }}
"""


@pytest.fixture(scope="module")
def large(checkpoint):
    """A model with the sizes of a 70B Llama. Its weight file is sparse."""
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    sizes.update(num_attention_heads=64, num_key_value_heads=8, max_position_embeddings=8192)
    return add_weights(checkpoint("LlamaForCausalLM", model_type="llama", **sizes))


@pytest.fixture(scope="module")
def rehearse(compat, large, checkpoint, tmp_path_factory):
    def run(matrix, release):
        path = tmp_path_factory.mktemp("matrix") / "matrix.toml"
        path.write_text(matrix.format(stable=STABLE, qwen=QWEN, large=large, seven=checkpoint()))
        return compat("run", path, f"--vllm={release}", "--device=cpu", "--jobs=1")

    return run


@pytest.fixture(scope="module")
def run(rehearse):
    return rehearse(MATRIX, "0.8.5")


def errors(run, cell, code):
    return run.findings(cell, code=code, severity="error")


def test_a_head_size_that_the_cpu_takes_is_refused_for_an_a100(run):
    on_cpu, for_card = (run.cell(model=STABLE, for_gpu=card) for card in (None, "a100"))
    assert (on_cpu["status"], for_card["status"], for_card["evidence"]) == ("pass", "fail", "cpu")
    (finding,) = errors(run, for_card, "gpu.refused")
    assert "Head size 80 is not supported" in finding["error"]
    assert (finding["fix"]["serve"], finding["fix"]["verified"]) == (
        "export VLLM_USE_V1=0",
        True,
    )


def test_every_cell_records_its_engine_and_attention(run):
    cells = run.cell(model=STABLE, for_gpu=None), run.cell(model=QWEN)
    found = [(c["status"], c["details"]["engine"], c["details"]["attention"]) for c in cells]
    assert found == [("pass", "V0", "TorchSDPA"), ("pass", "V1", "FlashAttention")]
    assert "no kernel ran" in run.stdout


def assert_needs_four_cards(run):
    one, four = run.cell(name="one"), run.cell(name="four")
    assert (one["status"], four["status"]) == ("fail", "pass")
    (finding,) = errors(run, one, "gpu.memory")
    assert re.search(r"The weights take 132\.[12] GiB", finding["message"])
    assert "A request of 8,192 tokens needs 2.5 GiB" in finding["message"]
    memory = four["details"]["memory"]
    assert memory["max_model_len"] == 8192
    assert memory["full_length_requests"] == pytest.approx(memory["kv_cache_gib"] / 0.625, abs=1)
    assert "--tensor-parallel-size" in finding["fix"]["serve"]
    assert four["details"]["rehearsal"]["weights"] == pytest.approx(141.9e9 / 4, rel=0.01)
    assert "gpu-memory" in four["covered"]
    assert not run.findings(four, code="gpu.memory")


def test_a_70b_needs_several_cards(run):
    assert_needs_four_cards(run)


@pytest.mark.thorough
@pytest.mark.parametrize(("code", "model"), [("gpu.refused", STABLE), ("gpu.memory", "one")])
def test_the_reproduction_fails_and_the_fix_passes(run, code, model):
    (finding,) = errors(run, run.cell(name=model, for_gpu="a100"), code)
    run.assert_reproduces(finding)
    run.assert_fix_works(finding)


@pytest.mark.thorough
@pytest.mark.parametrize("release", ["0.8.5", "0.11.0", "latest"])
def test_dtypes_splits_and_memory(rehearse, release):
    run = rehearse(THOROUGH, release)
    assert run.cell(name="half", for_gpu="a100")["status"] == "pass"
    (dtype,) = errors(run, run.cell(name="half", for_gpu="t4"), "gpu.refused")
    assert ("Bfloat16" in dtype["error"], "float16" in dtype["fix"]["serve"]) == (True, True)
    (split,) = errors(run, run.cell(name="three"), "gpu.refused")
    assert "(32)" in split["error"]
    assert split["fix"]["serve"].endswith("--tensor-parallel-size 2")
    assert_needs_four_cards(run)
    for name in ("stages", "offloaded", "arch:BertModel", "alibi"):
        cell = run.cell(name=name)
        assert "gpu-start" in cell["covered"], cell["reason"]
        assert cell["status"] != "fail", cell["reason"]
    (uneven,) = errors(run, run.cell(name="uneven"), "gpu.refused")
    assert uneven["fix"]["verified"]


@pytest.mark.thorough
@pytest.mark.parametrize("release", ["0.8.5", "0.11.0", "latest"])
def test_memory_within_the_doubt_is_neither_a_clean_pass_nor_an_error(rehearse, release):
    def with_shares(**shares):
        entries = []
        for name, share in shares.items():
            length = "" if name == "long" else ", max_model_len = 2048"
            options = f"options = {{{{ gpu_memory_utilization = {share}{length} }}}}"
            entries.append(f'{{{{ id = "{{seven}}", name = "{name}", {options} }}}}')
        return rehearse(f"{SMALL_BATCH}models = [{', '.join(entries)}]", release)

    # Releases differ in their overhead, so each says itself which share just fits.
    run = with_shares(roomy=0.5)
    roomy = run.cell()
    assert (roomy["status"], run.findings(roomy, code="gpu.memory")) == ("pass", [])
    memory, card = roomy["details"]["memory"], find_card("a100").memory
    needed = (memory["weights_gib"] + memory["overhead_gib"]) * gpus.GIB
    fits = (needed + roomy["details"]["rehearsal"]["cache"]) / card
    step = memory["doubt_gib"] * gpus.GIB / card / 2
    run = with_shares(tight=fits + step, close=fits - step, long=fits + step)
    tight = run.cell(name="tight")
    (near_miss,) = run.findings(tight, code="gpu.memory")
    assert (tight["status"], near_miss["severity"]) == ("pass", "warning")
    assert near_miss["fix"]["verified"]
    close = run.cell(name="close")
    assert (close["status"], close["details"]["blame"]) == ("untested", "close-memory")
    assert run.findings(close, code="gpu.memory")[0]["fix"]["verified"]
    (long,) = errors(run, run.cell(name="long"), "gpu.memory")
    assert long["fix"]["verified"]


@contextlib.contextmanager
def worker_on(release, newest):
    context = Context(Settings(), "cpu", print, rehearses=True)
    with contextlib.closing(context):
        yield context.workspace(Request(newest if release == "latest" else release)).worker


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["t4", "h100"])
@pytest.mark.parametrize("release", ["0.5.3", "0.8.5", "0.11.0", "latest"])
def test_each_release_takes_our_own_cuda_options(release, name, newest, tmp_path, monkeypatch):
    card = find_card(name)
    gpu = gpus.Gpu(card.name, "580", card.capability, card.memory)
    monkeypatch.setattr(gpus, "free_memory", lambda gpu: gpu.memory)
    glm = Model("arch:Glm4ForCausalLM", "refuses float16", None)
    with worker_on(release, newest) as worker:
        # Older releases take every model in float16.
        for model in (PLAIN_MODEL, *([glm] if release in ("0.11.0", "latest") else [])):
            folder = tmp_path / model.architecture
            folder.mkdir()
            with worker.rehearsing(card.description()).job(600) as job:
                with monkeypatch.context() as patch:
                    patch.setattr(job.worker, "device", "cuda")
                    subject = lay_out(job, model, folder, False, "small")
                known = job.call(protocol.describe_release())["options"]
                options = our_options.engine_options(subject, gpu, known)
                dummy = {**options, "load_format": "dummy"}
                report = job.call(protocol.rehearse(folder, dummy, {}, 0, None))
            assert report["crash"] is None, json.dumps(report["crash"])
            facts = report["facts"]
            assert facts["cache"] + facts["doubt"] < facts["room"]
            assert facts["dtype"] == options["dtype"] != ("bfloat16" if name == "t4" else "")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("release", "alone", "with_theirs"),
    # The newest takes a share as a cap, which may exceed what is free.
    [("0.8.5", False, True), ("0.11.0", True, False), ("latest", True, True)],
)
def test_our_share_starts_on_a_card_that_others_use(
    release, alone, with_theirs, newest, tmp_path, monkeypatch
):
    card, used = find_card("h100"), 50 * gpus.GIB
    gpu = gpus.Gpu(card.name, "580", card.capability, card.memory)
    monkeypatch.setattr(gpus, "free_memory", lambda gpu: gpu.memory - used)
    with worker_on(release, newest) as worker:
        with worker.job(600) as job:
            files = lay_out(job, PLAIN_MODEL, tmp_path, False, "small")

        def starts():
            options = our_options.engine_options(files, gpu, ["used_by_others"])
            options.update(load_format="dummy", used_by_others=used)
            with worker.rehearsing(card.description()).job(600) as job:
                return not job.call(protocol.rehearse(tmp_path, options, {}, 0, None))["crash"]

        assert starts() == alone
        files.used_by_others = used
        assert starts() == with_theirs


@pytest.mark.thorough
def test_a_release_too_new_for_the_driver_is_rehearsed(monkeypatch, tmp_path):
    t4 = gpus.Gpu("Tesla T4", "535", (7, 5), 15 * gpus.GIB, 12, "GPU-t4")
    monkeypatch.setattr(gpus, "find_gpus", lambda: [t4])
    monkeypatch.setattr(scheduling, "find_gpus", lambda: [t4])
    monkeypatch.setattr(gpus, "free_memory", lambda gpu: gpu.memory)
    flags = ["--require-gpu", "--cpu-if-old-driver", "--fresh", f"--out={tmp_path}"]
    assert main(["run", f"--model={QWEN}", "--check=load", *flags]) == 0
    cells = json.loads((tmp_path / "results.json").read_text())["cells"]
    found = [(cell["for_gpu"], cell["status"], cell["evidence"]) for cell in cells]
    assert found == [(None, "pass", "cpu"), ("7.5:15.0", "pass", "cpu")]


@pytest.mark.thorough
def test_each_release_says_which_engine_and_attention_ran(compat):
    releases = [f"--vllm={release}" for release in ("0.5.3", "0.11.0", "latest")]
    run = compat("run", f"--model={QWEN}", "--check=load", "--device=cpu", *releases)
    found = [(c["details"]["engine"], c["details"]["attention"]) for c in run.results["cells"]]
    assert found == [("V0", "TorchSDPA"), ("V1", "TorchSDPA"), ("V1", "CPUAttention")]
