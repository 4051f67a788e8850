import json
import re
import subprocess
import sys

import pytest


def test_without_a_matrix_it_does_nothing_and_imports_little(pytester):
    pytester.makepyfile("""
        import sys
        def test_modules():
            ours = {name for name in sys.modules if name.startswith("vllm")}
            assert ours == {"vllm_compat", "vllm_compat.plugin", "vllm_compat.core", "vllm_compat.core.settings"}
    """)
    ran = pytester.runpytest_subprocess()
    ran.assert_outcomes(passed=1)
    assert "results.json" not in ran.stdout.str()


@pytest.fixture
def matrix(pytester, index, model, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(pytester.path)
    model()
    (tmp_path / "client.py").write_text("import vllm")
    path = tmp_path / "matrix.toml"
    path.write_text(
        'vllm = "0.8.5"\nmodels = "chat"\nclients = "client.py"\nchecks = ["load", "signature"]'
    )
    return f"--compat-matrix={path}"


@pytest.mark.parametrize(
    ("marker", "checks"),
    [("", ["load", "signature"]), ("gpu", ["load"]), ("cpu", ["load"]), ("source", ["signature"])],
)
def test_one_test_a_cell(pytester, matrix, marker, checks):
    lines = pytester.runpytest_subprocess(matrix, "--collect-only", "-q", "-m", marker).outlines
    names = {"load": "load[chat, vllm 0.8.5]", "signature": "signature[client.py, vllm 0.8.5]"}
    assert [line for line in lines if "::" in line] == [
        f"vllm-compat::{names[check]}" for check in checks
    ]


@pytest.mark.parametrize("more", [[], ["-n", "2"]])
def test_gpu_cells_skip_and_say_why(pytester, matrix, more):
    ran = pytester.runpytest_subprocess(matrix, "-m", "gpu", "-rs", *more)
    assert ran.parseoutcomes()["skipped"] == 1
    ran.stdout.fnmatch_lines(["SKIPPED*needs a GPU*CUDA_VISIBLE_DEVICES*"])
    (cell,) = json.loads((pytester.path / "vllm-compat-results/results.json").read_text())["cells"]
    assert cell["status"] == "untested"


def test_a_bad_matrix_is_a_usage_error(pytester):
    ran = pytester.runpytest_subprocess("--compat-matrix=gone.toml")
    assert ran.ret == pytest.ExitCode.USAGE_ERROR
    assert "Traceback" not in ran.stderr.str()


def test_the_host_never_imports_what_belongs_to_the_worker():
    code = """
import importlib, pkgutil, sys, vllm_compat
for module in pkgutil.walk_packages(vllm_compat.__path__, "vllm_compat."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
print({"vllm", "torch", "transformers"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_required_gpu_cannot_be_skipped(pytester, matrix):
    ran = pytester.runpytest_subprocess(matrix, "-m", "gpu", "--compat-require-gpu")
    assert (ran.ret, ran.parseoutcomes()["failed"]) == (1, 1)


def test_a_releases_cells_stay_on_one_xdist_worker(pytester, matrix, model, tmp_path):
    names = [model(f"m{number}").name for number in range(6)]
    (tmp_path / "matrix.toml").write_text(
        f'vllm = ["0.5.3", "0.8.5"]\nmodels = {json.dumps(names)}'
    )
    lines = pytester.runpytest_subprocess(matrix, "-m", "gpu", "-n", "2", "-v").stdout.str()
    placed = set(re.findall(r"\[(gw\d)\].*(vllm [\d.]+)\]", lines))
    assert len(placed) == len(dict(placed)) == 2
