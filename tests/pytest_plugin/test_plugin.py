import json
import re
import subprocess
import sys

import pytest

from vllm_compat.api import read_results

pytestmark = pytest.mark.slow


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
    [
        ("", ["load", "signature"]),
        ("gpu", ["load"]),
        ("cpu", ["load"]),
        ("source", ["signature"]),
        ("gpu or cpu", ["load"]),
        ("not (cpu or source)", ["load"]),
        ("not gpu", ["load", "signature"]),
    ],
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


# It stands for any check, and gives each model the status that the model is named after.
BY_NAME = """
import contextlib, sys
from vllm_compat.checks.registry import CHECKS
from vllm_compat.core.results import Outcome
from vllm_compat.runtime.environments import building
from vllm_compat.runtime.environments.environment import Environment

def use(request, *rest):
    return contextlib.nullcontext(Environment(sys.executable, "3", {"vllm": request.vllm}, False))

GAPS = [{"name": "images", "reason": "No processor."}]
building.use = use
CHECKS["load"].run = lambda cell, context: Outcome(cell.model.name, "Why.", not_covered=GAPS)
"""
EXPECTED = '[[expect]]\ncode = "unsupported"\nreason = "too old"'


@pytest.mark.parametrize(
    ("status", "releases", "more", "outcome"),
    [
        ("unsupported", "0.8.5", "", "failed"),
        ("unsupported", "0.8.5", EXPECTED, "xfailed"),
        ("unsupported", ">=0.11", "", "skipped"),
        ("untested", "0.8.5", "", "errors"),
        ("untested", "0.8.5", "--allow-untested", "skipped"),
        ("pass", "0.8.5", "", "passed"),
    ],
)
def test_a_named_cell_must_get_a_verdict(
    pytester, matrix, tmp_path, status, releases, more, outcome
):
    flags, rules = ([more], "") if more.startswith("--") else ([], more)
    models = f'models = [{{ id = "chat", name = "{status}" }}]'
    (tmp_path / "matrix.toml").write_text(
        f'vllm = "{releases}"\nchecks = "load"\n{models}\n{rules}'
    )
    pytester.makeconftest(BY_NAME)
    ran = pytester.runpytest_subprocess(matrix, *flags)
    ran.assert_outcomes(**{outcome: 1})
    assert bool(read_results("vllm-compat-results").exit_status) == bool(ran.ret)
    for words in ("pass (partial)", "images: No processor."):
        assert (words in ran.stdout.str()) == (status == "pass")


MARKED = "import pytest\n@pytest.mark.each_vllm\ndef test_it(): pass"


@pytest.mark.parametrize(
    ("arguments", "releases"),
    [([], ["0.5.3", "0.8.5"]), (["--compat-vllm=0.10.0"], ["0.10.0"])],
)
def test_marked_tests_take_the_gpu_and_the_releases_of_the_run(
    pytester, matrix, tmp_path, arguments, releases
):
    text = 'vllm = ["0.5.3", "0.8.4", "0.8.5"]\n[[exclude]]\nvllm = "0.8.4"'
    (tmp_path / "matrix.toml").write_text(text)
    pytester.makepyfile(test_one=MARKED, conftest="import vllm")
    ran = pytester.runpytest_subprocess(matrix, "-m", "gpu", "--strict-markers", *arguments)
    ran.assert_outcomes(skipped=len(releases))
    cells = read_results("vllm-compat-results").cells
    assert [(c.check, c.vllm, c.evidence) for c in cells] == [("test", v, "gpu") for v in releases]


def test_only_the_marker_excuses_a_missing_gpu(pytester, matrix):
    pytester.makepyfile(test_one=MARKED)
    ran = pytester.runpytest_subprocess(matrix, "--compat-device=cuda", "-m", "not source")
    assert (ran.ret, ran.parseoutcomes()["errors"]) == (1, 2)


def test_the_marker_source_installs_no_release_for_marked_tests(pytester, matrix, tmp_path):
    pytester.makepyfile(test_one=MARKED)
    ran = pytester.runpytest_subprocess(matrix, "-m", "source", "--collect-only", "-q")
    assert (ran.ret, "resolving" in ran.stderr.str()) == (0, False)
    assert not list(tmp_path.glob("cache/environments/vllm-*"))
