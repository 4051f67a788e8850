"""A user's own adapter: each verdict is held against real vLLM on the real weights."""

import json
import sys

import pytest
import truth


def judge(compat, folder, release):
    names = sorted(path.name for path in folder.iterdir() if path.is_dir() and path.name != "base")
    adapters = [f"--adapter={name}" for name in names]
    arguments = ["--vllm", release, "--check", "load", "--device", "cpu"]
    return compat("run", "--model", "base", *adapters, *arguments, cwd=folder)


def assert_agrees(run, folder):
    cells = {cell["adapter"]: cell for cell in run.results["cells"] if cell["adapter"]}
    with truth.worker_of(run) as worker:
        real = {name: truth.code_for(worker, folder / "base", folder / name) for name in cells}
    assert {name: truth.verdict_of(run, cell) for name, cell in cells.items()} == real
    assert not any(code for name, code in real.items() if name.startswith("sound"))
    assert run.cell(adapter=None)["status"] == "pass"


@pytest.fixture(scope="module")
def folder(samples):
    return samples("adapters")


@pytest.fixture(scope="module")
def run(compat, folder):
    return judge(compat, folder, "0.8.5")


def test_every_verdict_is_real_vllms(run, folder):
    assert_agrees(run, folder)


@pytest.mark.thorough
@pytest.mark.parametrize("release", ["0.11.0", "latest"])
def test_every_verdict_is_real_vllms_on_later_releases(compat, folder, release):
    assert_agrees(judge(compat, folder, release), folder)


@pytest.mark.parametrize(
    ("adapter", "name", "serve"),
    [
        ("rank-64", "max_lora_rank", "--max-lora-rank 64 --lora-modules adapter=rank-64"),
        ("other-prefix", "language_model", "--lora-modules adapter=repaired-adapter"),
        ("alpha-for-one-layer", "alpha_pattern", "vllm serve merged"),
        ("dora", "use_dora", "vllm serve merged"),
    ],
)
def test_a_fault_is_named_and_has_a_tried_fix(run, adapter, name, serve):
    (finding,) = run.findings(run.cell(adapter=adapter))
    assert name in finding["name"]
    assert (finding["fix"]["verified"], finding["fix"]["serve"].endswith(serve)) == (True, True)


def test_an_ignored_adapter_reproduces(run):
    run.assert_reproduces(*run.findings(run.cell(adapter="other-prefix")))


@pytest.mark.thorough
def test_every_reproduction_fails_and_every_tried_fix_answers_as_meant(run, folder):
    with truth.worker_of(run) as worker:
        for cell in run.results["cells"]:
            for finding in run.findings(cell):
                run.assert_reproduces(finding)
                if not (finding["fix"] and finding["fix"]["verified"]):
                    continue
                run.assert_fix_works(finding)
                beside, meant = (
                    (run.out / finding["fix"]["script"]).parent,
                    folder / cell["adapter"],
                )
                for merged in beside.glob("merged"):
                    # The merge is saved in bfloat16, as its base is.
                    assert truth.code_for(worker, merged, meant=meant, tolerance=0.1) is None
                for copy in beside.glob("repaired-adapter"):
                    assert truth.code_for(worker, folder / "base", copy, meant) is None


@pytest.mark.thorough
def test_pytest_checks_an_adapter_on_its_own_base(folder, pytester, monkeypatch):
    monkeypatch.undo()  # pytester moves HOME, and with it the cache of environments.
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    matrix = pytester.path / "matrix.toml"
    matrix.write_text(
        f'vllm = ["0.8.5", "latest"]\nadapters = "{folder / "sound"}"\nchecks = "load"'
    )
    arguments = ["--compat-matrix", matrix, "-m", "cpu", "--compat-out", pytester.path / "out"]
    pytester.run(sys.executable, "-m", "pytest", pytester.path, *arguments).assert_outcomes(
        passed=4
    )
    cells = json.loads((pytester.path / "out/results.json").read_text())["cells"]
    assert ["adapter-load" in cell["covered"] for cell in cells] == [False, True] * 2
