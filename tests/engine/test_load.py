import json
import shutil
import sys

import pytest
from packaging.version import Version

from vllm_compat import api
from vllm_compat.core.errors import NoUsableGpu
from vllm_compat.runtime.environments.environment import inspect_interpreter
from vllm_compat.runtime.gpu_workers import require_fit
from vllm_compat.runtime.gpus import Gpu
from vllm_compat.runtime.workers import Worker
from vllm_compat_worker import protocol
from vllm_compat_worker.weights.hollow import write_safetensors

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    "releases",
    [["0.5.3", "latest"], pytest.param(["0.8.5", "0.11.0"], marks=pytest.mark.thorough)],
)
def test_a_real_model_passes_on_every_supported_release(compat, tmp_path, newest, releases):
    matrix = tmp_path / "matrix.toml"
    matrix.write_text(f"""
        vllm = {releases}
        models = ["{SMOL}", {{ id = "{SMOL}", weights = "real" }}]
    """)
    run = compat("run", matrix, "--device", "cpu")
    for release in (own.replace("latest", newest) for own in releases):
        for subject in ("miniature", "real"):
            cell = run.cell(check="load", vllm=release, subject=subject)
            assert (cell["status"], cell["evidence"]) == ("pass", "cpu"), cell
            weights = "weights" if subject == "real" else "weights-sampled"
            assert cell["covered"] == [
                "tokens",
                "sampling-defaults",
                "full-size-load",
                weights,
                "arithmetic",
                "config",
                "long-context",
            ]
    assert run.status == 0, run.stdout


@pytest.fixture(scope="module")
def assorted(compat, checkpoint, tmp_path_factory):
    remote = checkpoint("OwnForCausalLM", model_type="own", auto_map={"AutoConfig": "own.Config"})
    (remote / "own.py").write_text(f"open({str(remote / 'ran')!r}, 'w')")
    broken_tokenizer = checkpoint()
    (broken_tokenizer / "tokenizer.json").write_text('{"model": 1}')
    folders = {
        "remote": remote,
        "tokenizer": broken_tokenizer,
        "bare": checkpoint(),
    }
    models = [
        f'{{ name = "{name}", id = {json.dumps(str(path))} }}' for name, path in folders.items()
    ]
    matrix = tmp_path_factory.mktemp("matrix") / "assorted.toml"
    matrix.write_text(f"""
        vllm = "0.8.5"
        checks = "load"
        models = [{", ".join(models)},
            {{ name = "half", id = "arch:LlamaForCausalLM", options = {{ dtype = "bfloat16" }} }},
            {{ name = "t4", id = "arch:LlamaForCausalLM", options = {{ dtype = "float16" }} }},
            {{ name = "cache", id = "arch:LlamaForCausalLM", options = {{ kv_cache_dtype = "fp8" }} }},
            {{ name = "two", id = "arch:LlamaForCausalLM", options = {{ tensor_parallel_size = 2 }} }},
            {{ name = "window", id = "arch:MistralForCausalLM", config = {{ sliding_window = 16 }} }},
            {{ name = "future", id = "arch:SmolLM3ForCausalLM" }},
        ]
    """)
    return compat("run", matrix, "--device", "cpu"), folders


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("remote", "untested", "--trust-remote-code"),
        ("future", "unsupported", "SmolLM3ForCausalLM"),
        ("cache", "untested", "needs a GPU"),
        ("two", "untested", "several GPUs"),
        ("window", "pass", "within"),
        ("half", "pass", "within"),
        ("t4", "pass", "within"),
    ],
)
def test_what_is_not_the_models_fault_is_no_failure(assorted, name, status, words):
    cell = assorted[0].cell(name=name)
    assert (cell["status"], words in cell["reason"]) == (status, True), cell


def test_a_folder_without_weights_does_not_look_loaded(assorted):
    cell = assorted[0].cell(name="bare")
    covered = ["tokens", "sampling-defaults", "arithmetic", "config", "long-context"]
    assert (cell["status"], cell["covered"]) == ("pass", covered)
    assert "pass (miniature only)" in assorted[0].stdout


def test_a_named_model_that_the_release_lacks_fails_the_run(assorted):
    assert (assorted[0].status, assorted[0].cell(name="future")["named"]) == (1, True)


def test_remote_code_does_not_run_unasked(assorted):
    assert not (assorted[1]["remote"] / "ran").exists()


def test_an_unreadable_tokenizer_is_the_checkpoints_fault(assorted):
    run = assorted[0]
    (finding,) = run.findings(run.cell(name="tokenizer"))
    assert (finding["code"], finding["layer"]) == ("load.crash", "checkpoint")
    assert finding["fix"] is None
    run.assert_reproduces(finding)


def sabotaged(root, tmp_path, file, right, wrong):
    """The command, from a copy of the source with one fault in a stand-in."""
    shutil.copytree(root / "compat", tmp_path / "compat")
    path = tmp_path / "compat/vllm_compat_worker/standins" / file
    assert right in path.read_text()
    path.write_text(path.read_text().replace(right, wrong))
    return {"env": {"PYTHONPATH": str(tmp_path / "compat")}}


def test_a_faulty_attention_stand_in_fails_the_self_test(compat, root, tmp_path):
    fault = sabotaged(root, tmp_path, "attention.py", "ahead > 0", "ahead >= 0")
    run = compat(
        "run", "--model", SMOL, "--vllm", "0.8.5", "--check", "load", "--device", "cpu", **fault
    )
    cell = run.cell(check="load")
    assert (run.status, cell["status"]) == (3, "error")
    assert "differ from transformers" in cell["reason"]


@pytest.mark.parametrize(
    ("file", "right", "wrong", "error"),
    [
        ("layers.py", "wide = x.float()", "wide = planted.float()", "NameError"),
        ("attention.py", "tp_rank=ANY,", "", "too many positional arguments"),
    ],
)
def test_a_bug_in_a_stand_in_is_an_error(compat, root, tmp_path, file, right, wrong, error):
    fault = sabotaged(root, tmp_path, file, right, wrong)
    arguments = ["--vllm", "0.5.3", "--check", "load", "--device", "cpu"]
    cell = compat("run", "--model", "arch:Qwen2ForCausalLM", *arguments, **fault).cell()
    assert (cell["status"], cell["details"]["blame"]) == ("error", "stand-in-bug")
    assert error in cell["reason"]


def test_a_fault_that_only_one_model_meets_is_a_wrong_result(compat, root, tmp_path):
    # The self-test's heads are wider than this model's, so it does not meet the fault.
    wrong = "sin = -sin if head_size == 64 else sin\n    width = table.shape[-1]"
    fault = sabotaged(root, tmp_path, "layers.py", "width = table.shape[-1]", wrong)
    run = compat(
        "run", "--model", SMOL, "--vllm", "0.5.3", "--check", "load", "--device", "cpu", **fault
    )
    (finding,) = run.findings(run.cell(check="load"))
    assert (run.status, finding["code"]) == (1, "load.wrong-result")
    run.assert_reproduces(finding)


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("__import__('time').sleep(999)", "TimeoutError"),
        ("__import__('os').abort()", "ProcessDied"),
    ],
)
def test_a_hang_or_a_death_is_that_cells_result_and_the_run_goes_on(
    compat, root, tmp_path, fault, error
):
    wrong = f"head_size == 64 and {fault}\n    width = table.shape[-1]"
    injected = sabotaged(root, tmp_path, "layers.py", "width = table.shape[-1]", wrong)
    models = ["--model", SMOL, "--model", "arch:Qwen2ForCausalLM", "--jobs", "1", "--timeout", "10"]
    run = compat(
        "run", *models, "--vllm", "0.5.3", "--check", "load", "--device", "cpu", **injected
    )
    assert [cell["status"] for cell in run.results["cells"]] == ["fail", "pass"]
    assert run.results["findings"][0]["error"].startswith(error)


@pytest.mark.thorough
def test_pins_that_break_a_release_are_a_real_crash(compat):
    arguments = ["--vllm", "0.11.0", "--transformers", "5.0.0", "--transformers", "4.44.0"]
    run = compat(
        "run", "--model", "arch:Qwen2ForCausalLM", "--check", "load", "--device", "cpu", *arguments
    )
    (finding,) = run.findings(run.cell(transformers="5.0.0"))
    assert (finding["code"], finding["layer"]) == ("load.crash", "transformers")
    assert finding["fix"]["install"] == "pip install transformers==4.56.2"
    run.assert_reproduces(finding)
    conflict = run.cell(transformers="4.44.0")
    assert (conflict["status"], "transformers>=" in conflict["reason"]) == ("unsupported", True)


@pytest.mark.thorough
@pytest.mark.parametrize("release", ["0.9.0", "0.11.0"])
def test_a_release_that_a_plain_install_breaks_gets_a_pin(compat, release):
    run = compat("run", "--model", SMOL, "--vllm", release, "--resolve", "today", "--device", "cpu")
    assert {cell["status"] for cell in run.results["cells"]} == {"fail"}
    (finding,) = run.results["findings"]
    assert (finding["code"], finding["layer"]) == ("load.crash", "transformers")
    assert finding["fix"]["verified"]
    assert " transformers==4." in finding["fix"]["install"]
    run.assert_reproduces(finding)


def test_an_existing_interpreter_is_used_and_nothing_is_installed(compat, assorted, tmp_path):
    python = assorted[0].python("0.8.5")
    arguments = ["--model", "arch:Qwen2ForCausalLM", "--python", python, "--device", "cpu"]
    run = compat("run", *arguments, env={"VLLM_COMPAT_CACHE": str(tmp_path)})
    assert [(c["vllm"], c["status"]) for c in run.results["cells"]] == [("0.8.5", "pass")] * 2
    assert not (tmp_path / "environments").exists()


def test_a_verdict_is_reused_until_its_input_changes(compat, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("{% for m in messages %}{{ m.content or '' }}{% endfor %}")
    # A release that no rehearsal moves to its full environment between two of these runs.
    arguments = ["template", template, "--vllm", "0.5.3", "--via", "transformers"]
    assert not compat(*arguments).cell()["reused"]
    assert compat(*arguments, fresh=False).cell()["reused"]
    template.write_text("{{ messages[0].content }}")
    assert not compat(*arguments, fresh=False).cell()["reused"]


@pytest.mark.thorough
def test_pytest_gives_the_commands_verdicts(compat, pytester, monkeypatch, root):
    monkeypatch.undo()  # pytester moves HOME, and with it the cache of environments.
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    arguments = [
        "--compat-matrix",
        "quickstart",
        "-m",
        "cpu",
        "--compat-out",
        pytester.path / "out",
    ]
    ran = pytester.run(sys.executable, "-m", "pytest", pytester.path, *arguments)
    ran.assert_outcomes(passed=5, xfailed=1)
    cells = json.loads((pytester.path / "out/results.json").read_text())["cells"]
    expected = compat("run", "quickstart", "--device", "cpu", fresh=False).results["cells"]
    assert [(c["id"], c["status"]) for c in cells] == [(c["id"], c["status"]) for c in expected]


def write_header(folder, head):
    """The tensors of a 7B Qwen2 checkpoint, without their values."""
    width, keys, inner = 3584, 512, 18944
    layer = {"self_attn.o_proj.weight": [width, width], "mlp.down_proj.weight": [width, inner]}
    layer.update({f"mlp.{name}_proj.weight": [inner, width] for name in ("gate", "up")})
    layer.update({f"{name}_layernorm.weight": [width] for name in ("input", "post_attention")})
    for name, height in (("q", width), ("k", keys), ("v", keys)):
        layer[f"self_attn.{name}_proj.weight"] = [height, width]
        layer[f"self_attn.{name}_proj.bias"] = [height]
    shapes = {"model.embed_tokens.weight": [152064, width], "model.norm.weight": [width], **head}
    shapes.update({f"model.layers.{n}.{name}": layer[name] for n in range(28) for name in layer})
    write_safetensors(folder / "model.safetensors", {n: ("BF16", s) for n, s in shapes.items()})
    return folder


def test_a_missing_head_fails_whether_or_not_the_release_notices(compat, checkpoint):
    folder = write_header(checkpoint(tie_word_embeddings=False), {})
    releases = ["--vllm", "0.5.3", "--vllm", "0.8.5"]
    run = compat("run", "--model", folder, *releases, "--check", "load", "--device", "cpu")
    findings = [run.findings(cell)[0] for cell in run.results["cells"]]
    assert [finding["code"] for finding in findings] == ["load.wrong-result", "load.crash"]
    assert all(f["layer"] == "checkpoint" and "lm_head.weight" in f["message"] for f in findings)


def test_a_tokenizer_that_is_too_new_is_mended_by_a_pin(compat, checkpoint):
    folder = checkpoint(vocab_size=49152)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    # As tokenizers writes them from 0.20 on.
    tokenizer["model"]["merges"] = [merge.split(" ") for merge in tokenizer["model"]["merges"]]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    run = compat("run", "--model", folder, "--vllm", "0.5.3", "--check", "load", "--device", "cpu")
    (finding,) = run.results["findings"]
    assert (finding["layer"], finding["fix"]["verified"]) == ("checkpoint", True)
    pin = finding["fix"]["install"].removeprefix("pip install transformers==")
    assert Version(pin) >= Version("4.45")


def test_trouble_in_the_search_for_a_fix_keeps_the_verdict_and_is_not_remembered(
    checkpoint, tmp_path, monkeypatch
):
    def fail(*arguments):
        raise api.HarnessError("The index is down.")

    monkeypatch.setattr("vllm_compat.checks.model.other_releases.later_transformers", fail)
    folder = checkpoint(vocab_size=512)
    (folder / "tokenizer.json").write_text('{"model": {}}')
    for _ in range(2):
        run = api.run(models=str(folder), vllm="0.5.3", checks="load", device="cpu", out=tmp_path)
        (cell,) = run.cells
        assert (cell.status, cell.reused) == ("fail", False)
        assert cell.details["notes"][-1].endswith("The index is down.")


@pytest.mark.thorough
def test_a_miniature_keeps_a_score_head_under_a_causal_config(compat, checkpoint):
    folder = write_header(checkpoint(tie_word_embeddings=True), {"score.weight": [1, 3584]})
    others = [f"--model=arch:{name}ForCausalLM" for name in ("Mixtral", "Falcon")]
    run = compat(
        "run", "--model", folder, *others, "--vllm", "0.8.5", "--check", "load", "--device", "cpu"
    )
    assert [cell["status"] for cell in run.results["cells"]] == ["fail", "pass", "pass"]
    (finding,) = run.results["findings"]
    assert (finding["layer"], "score.weight" in finding["message"]) == ("checkpoint", True)
    assert '"architectures": ["Qwen2ForSequenceClassification"]' in finding["fix"]["summary"]
    run.assert_reproduces(finding)


REMOTE_CODE = """
import transformers
class OwnConfig(transformers.Qwen2Config):
    model_type = "own"
class Qwen2ForCausalLM(transformers.Qwen2ForCausalLM):
    config_class = OwnConfig
"""


def test_remote_code_runs_with_the_flag(compat, checkpoint, tmp_path):
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Qwen2ForCausalLM"}
    folder = checkpoint(model_type="own", auto_map=classes)
    (folder / "own.py").write_text(REMOTE_CODE)
    arguments = ["--model", folder, "--vllm", "0.8.5", "--check", "load", "--trust-remote-code"]
    run = compat("run", *arguments, env={"HF_MODULES_CACHE": str(tmp_path)})
    assert run.cell()["status"] == "pass", run.stdout


@pytest.mark.thorough
def test_the_float16_tolerance_still_catches_a_fault(compat, root, tmp_path):
    wrong = "sin = -sin if query.dtype == torch.float16 else sin\n    width = table.shape[-1]"
    fault = sabotaged(root, tmp_path, "layers.py", "width = table.shape[-1]", wrong)
    arguments = [
        "--vllm",
        "0.8.5",
        "--check",
        "load",
        "--device",
        "cpu",
        "--option",
        "dtype=float16",
    ]
    run = compat("run", "--model", "arch:LlamaForCausalLM", *arguments, **fault)
    assert [finding["code"] for finding in run.results["findings"]] == ["load.wrong-result"]


def test_a_real_torch_says_which_cards_it_suits(assorted):
    worker = Worker(inspect_interpreter(assorted[0].python("0.8.5")), "cuda")
    try:
        with worker.job(300) as job:
            build = job.call(protocol.describe_build())
    finally:
        worker.close()
    if build[0] is None:
        pytest.skip("the index gave this environment a torch for the CPU")
    require_fit(Gpu("T4", "550", (7, 5), 1, 12), *build)
    for card in (Gpu("T4", "470", (7, 5), 1, 11), Gpu("P100", "550", (6, 0), 1, 12)):
        with pytest.raises(NoUsableGpu):
            require_fit(card, *build)
