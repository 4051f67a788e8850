"""What commits 3cdca47 and cacb495 released still works. These tests use only the public interface."""

import dataclasses
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_compat import api
from vllm_compat.cli import main

pytestmark = pytest.mark.slow

COMMON = "--vllm --python --out --fresh"
ENGINES = "--transformers --resolve --device --require-gpu --trust-remote-code --timeout --jobs"
CHATS = "--messages --via --base --require"
FLAGS = {
    "run": "--model --template --client --check --real-weights --option --config --export "
    f"--try-releases --shard --list-shards {COMMON} {ENGINES} {CHATS}",
    "api": f"--confirm {COMMON}",
    "template": f"{COMMON} {ENGINES} {CHATS}",
    "triage": "--client --no-run --out --fresh --device --try-releases --timeout",
    "report": "--out",
    "diff": "--help",
    "selftest": f"--model --keep --device --jobs {COMMON}",
    "cache": "--days",
}
PYTEST_OPTIONS = (
    "matrix vllm device python resolve out fresh timeout trust-remote-code require-gpu shard"
)
FIELDS = {
    api.CellResult: "id check status reason vllm evidence model name subject options transformers "
    "template via client row seconds reused findings expected as_expected details",
    api.Finding: "id code severity layer message error name file line vllm repro fix details",
    api.Results: "environments cells findings triage shards is_partial unfinished",
}
CODES = {
    "load": "crash wrong-result",
    "pooling": "crash wrong-result",
    "signature": "attribute call import override",
    "template": "conflict crash doubled-bos garbled lost missing no-stop refused runaway "
    "unknown-marker",
}
EVERY_KEY = """
vllm = ["0.8.5"]
weights = "miniature"
options = { seed = 1 }
config = { rope_theta = 5 }

[[group]]
models = ["chat", { id = "scorer", name = "reward", pooling_params = [{ dimensions = 8 }] }]
clients = ["async-engine", "client.py"]
checks = ["load", "pooling", "signature", "template"]

[[group]]
models = "chat"
exports = "peft"
checks = "load"

[[group]]
transformers = "4.44.0"
templates = "a.jinja"
base = "b.jinja"
messages = "talk.json"
via = ["vllm", "transformers"]
require = "system"

[[exclude]]
template = "a.jinja"
via = "vllm"
"""
CHAT = "chat (rope_theta=5, seed=1)"
CELL_IDS = [
    f"load[{CHAT}, vllm 0.8.5]",
    f"load[{CHAT}, async-engine, vllm 0.8.5]",
    "load[reward, vllm 0.8.5]",
    "pooling[reward, vllm 0.8.5]",
    "pooling[reward, async-engine, vllm 0.8.5]",
    f"template[{CHAT}, vllm 0.8.5]",
    "signature[client.py, vllm 0.8.5]",
    f"load[{CHAT} merged by peft, vllm 0.8.5]",
    f"load[{CHAT} with lora_request, vllm 0.8.5]",
    "template[a.jinja, base b.jinja, with talk.json, via transformers, requiring system, "
    "transformers 4.44.0, vllm 0.8.5]",
]
WITHOUT_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_is_still_there(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(FLAGS[command].split()) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


def test_every_pytest_option_is_still_there(pytester):
    text = pytester.runpytest("--help").stdout.str()
    wanted = {f"--compat-{name}" for name in PYTEST_OPTIONS.split()} | {"compat_matrix"}
    assert wanted <= set(re.findall(r"[\w-]+", text))


def test_the_python_names_keep_their_arguments_and_the_order_of_their_fields():
    assert {"HarnessError", "UsageError", "read_results", "run"} <= set(api.__all__)
    arguments = "matrix models vllm templates clients checks device fresh out progress"
    assert set(arguments.split()) <= set(inspect.signature(api.run).parameters)
    for kind, names in FIELDS.items():
        fields = [field.name for field in dataclasses.fields(kind)]
        assert fields[: len(names.split())] == names.split()


@pytest.fixture
def matrix(index, model, tmp_path):
    """A file with every key and every finding code."""
    index.publish("transformers", "4.44.0")
    model("chat"), model("scorer", "Qwen2ForSequenceClassification")
    for name in ("a.jinja", "b.jinja"):
        (tmp_path / name).write_text("{{ messages }}")
    (tmp_path / "talk.json").write_text('[{"role": "user", "content": "Hi"}]')
    (tmp_path / "client.py").write_text("from vllm import Gone\n")
    codes = [f"{check}.{name}" for check, names in CODES.items() for name in names.split()]
    expected = "".join(f'[[expect]]\ncode = "{code}"\nreason = "known"\n' for code in codes)
    (tmp_path / "matrix.toml").write_text(EVERY_KEY + expected)
    return tmp_path / "matrix.toml"


def run_without_engines(*arguments):
    """With CUDA asked for and hidden, each cell is planned and reported, and nothing installs."""
    command = [sys.executable, "-m", "vllm_compat", "run", *arguments, "--device", "cuda"]
    ran = subprocess.run(command, env={**os.environ, **WITHOUT_GPU}, capture_output=True, text=True)
    assert ran.returncode != 2, ran.stderr
    return api.read_results("vllm-compat-results")


def test_a_matrix_gives_the_same_cells_in_the_same_order(matrix):
    assert [cell.id for cell in run_without_engines(matrix).cells] == CELL_IDS


def test_pytest_gives_the_same_tests_and_markers(matrix):
    def collected(marker):
        options = ["--collect-only", "-q", "--compat-matrix", matrix, "-m", marker]
        ran = subprocess.run([sys.executable, "-m", "pytest", *options], capture_output=True)
        return re.findall(r"(?m)^vllm-compat::(.*)", ran.stdout.decode())

    assert collected("source") == [CELL_IDS[6]]
    assert collected("cpu") == collected("gpu") == CELL_IDS[:6] + CELL_IDS[7:]


def test_a_finding_keeps_its_id(index):
    index.publish("vllm", "0.12.0", {"vllm/__init__.py": "class LLM: ...\n"})
    Path("client.py").write_text("from vllm import Gone\n")
    results = api.run(clients="client.py", vllm="0.12.0")
    assert (list(results.findings), results.exit_status) == (["signature.import-d0a51aaa"], 1)


def test_an_entry_point_adds_a_client(index, model, tmp_path, monkeypatch):
    index.publish("other", "1.0", {"other/__init__.py": "import vllm\n"})
    record = tmp_path / "site/addon-1.0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: addon\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[vllm_compat.clients]\nother = other_driver\n")
    (tmp_path / "site/other_driver.py").write_text("raise SystemExit('the host never runs this')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    model("chat")
    results = run_without_engines("--model=chat", "--client=other", "--vllm=0.8.5", "--check=load")
    assert "load[chat, other, vllm 0.8.5]" in [cell.id for cell in results.cells]


@pytest.mark.parametrize(("name", "status"), [("format-1.json", 0), ("cacb495/results.json", 1)])
def test_stored_results_open_whole_and_keep_their_exit_status(root, tmp_path, name, status):
    path = root / "tests/stored" / name
    stored, opened = json.loads(path.read_text()), api.read_results(path)
    for old, new in zip(stored["cells"], opened.cells, strict=True):
        assert old.items() <= vars(new).items()
    assert stored["findings"] == [vars(finding) for finding in opened.findings.values()]
    assert stored["environments"] == opened.environments
    assert main(["report", str(path), "--out", str(tmp_path)]) == status
    assert main(["diff", str(path), str(tmp_path)]) == 0


@pytest.mark.published
def test_a_stored_matrix_gives_its_stored_cells(root, tmp_path, monkeypatch, capsys):
    """Its engine cells are held against a real run in `engine/test_founding.py`."""
    monkeypatch.chdir(root / "tests/stored/cacb495")
    stored = api.read_results(".")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-m", "vllm_compat", "run", "matrix.toml", "--device=cuda"]
    subprocess.run([*command, "--out", tmp_path], capture_output=True)
    assert [cell.id for cell in api.read_results(tmp_path).cells] == [c.id for c in stored.cells]
    main(["diff", ".", str(tmp_path)])
    changes = capsys.readouterr().out
    assert changes.startswith("No longer tested")  # The cells that lack their GPU.
    assert "signature[" not in changes
