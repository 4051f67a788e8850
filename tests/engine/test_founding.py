import contextlib
import json
import socket
import subprocess
import sys
from dataclasses import replace

import pytest
from uv import find_uv_bin

from browser_fixtures import download_reproduction
from vllm_compat.api import read_results
from vllm_compat.report.changes import Changes, compare


@pytest.fixture(scope="module")
def run(compat, root):
    return compat("run", root / "matrices/founding.toml", "--device", "cpu", "--jobs=2")


def test_the_expected_failures_are_the_only_ones(run):
    assert run.status == 0, run.stdout
    assert "Expected failures that passed" not in run.stdout
    assert run.cell(model="arch:Qwen2ForCausalLM")["status"] == "pass"
    assert run.cell(check="signature")["status"] == "pass"


def test_a_generation_request_kills_a_pooling_engine(run):
    (finding,) = run.findings(run.cell(check="pooling"), code="pooling.crash")
    assert finding["error"] == "AttributeError: 'NoneType' object has no attribute 'dimensions'"
    assert (finding["severity"], finding["layer"], finding["vllm"]) == (
        "warning",
        "vllm",
        ["0.8.5"],
    )
    assert finding["file"].endswith("pooler.py")
    run.assert_reproduces(finding)


def test_the_exported_template_crashes_and_its_base_does_not(run):
    base = run.cell(template="templates/base.jinja")
    assert base["status"] == "pass"
    assert not run.findings(base, code="template.crash")
    exported = run.cell(template="templates/exported.jinja")
    assert (exported["vllm"], exported["transformers"]) == ("0.5.3", "4.44.0")
    (finding,) = run.findings(exported, severity="error")
    assert finding["error"] == 'TypeError: can only concatenate str (not "NoneType") to str'
    assert (finding["line"], len(finding["details"]["request"]["messages"])) == (2, 1)
    run.assert_reproduces(finding)


@pytest.fixture
def with_uv(run, tmp_path):
    """Give uv a reproduction that lies alone. Return its finding, and what uv did."""
    (finding,) = run.findings(run.cell(template="templates/exported.jinja"), severity="error")
    (script := tmp_path / "alone.py").write_text((run.out / finding["repro"]).read_text())

    def call(*words):
        command = [find_uv_bin(), "--no-cache", *words, script]
        return finding, subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    return call


def test_a_reproductions_own_pins_resolve_to_its_release(with_uv):
    finding, ran = with_uv("sync", "--dry-run", "--script")
    assert f"+ vllm=={finding['vllm'][0]}" in ran.stderr


@pytest.mark.thorough
def test_uv_starts_a_reproduction_from_its_own_pins(with_uv):
    finding, ran = with_uv("run", "--verbose")
    assert finding["error"] in ran.stderr[-1000:]
    assert "pyairports==" not in ran.stderr


@pytest.mark.parametrize(
    "matrix", ["founding", pytest.param("quickstart", marks=pytest.mark.thorough)]
)
def test_every_reproduction_runs_as_it_is_taken_from_the_page(run, compat, visit, tmp_path, matrix):
    run = run if matrix == "founding" else compat("run", matrix, "--device=cpu", fresh=False)
    findings = [finding for finding in run.results["findings"] if finding["repro"]]
    assert findings
    for finding in findings:
        (empty := tmp_path / finding["id"]).mkdir()
        script = download_reproduction(visit(run.out), finding, empty)
        ran = run.reproduce({**finding, "repro": script})
        assert (ran.returncode, finding["error"] in ran.stderr) == (1, True), ran.stderr


@pytest.mark.parametrize("name", ["format-1.json", "cacb495"])
def test_nothing_changed_since_the_stored_results(run, root, name):
    stored, now = read_results(root / "tests/stored" / name), read_results(run.out)
    shared = {cell.id for cell in stored.cells} & {cell.id for cell in now.cells}
    for results in (stored, now):
        # Without its expectations, so that each failure's findings are compared.
        results.cells = [replace(c, as_expected=False) for c in results.cells if c.id in shared]
    assert "fail" in {cell.status for cell in now.cells}
    assert compare(stored, now) == Changes()


def test_the_abandoned_package_is_never_installed(run):
    assert all("pyairports" not in e["packages"] for e in run.results["environments"])


def verdicts(results):
    return [(cell["id"], cell["status"], cell["findings"]) for cell in results["cells"]]


@pytest.fixture
def gateways(tmp_path):
    """Two xdist workers that are reached over loopback sockets, as other machines would be."""
    with contextlib.ExitStack() as stack:
        flags = ["--dist", "load"]
        for _ in range(2):
            with socket.socket() as free:
                free.bind(("127.0.0.1", 0))
                address = f"127.0.0.1:{free.getsockname()[1]}"
            command = [sys.executable, "-u", "-m", "execnet.script.socketserver", address]
            server = stack.enter_context(
                subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
            )
            stack.callback(server.kill)
            assert any("accept" in line.lower() for line in server.stdout)
            flags += ["--tx", f"socket={address}"]
        yield flags


@pytest.mark.parametrize("is_remote", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_xdist_gives_the_same_verdicts(run, request, tmp_path, monkeypatch, is_remote):
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    flags = request.getfixturevalue("gateways") if is_remote else ["-n", "2"]
    matrix = [
        "--compat-matrix=founding",
        "--compat-device=cpu",
        "--compat-out=out",
        "--compat-fresh",
    ]
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", *matrix, *flags],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert verdicts(json.loads((tmp_path / "out/results.json").read_text())) == verdicts(
        run.results
    )


def test_three_shards_merge_into_the_same_verdicts(run, compat):
    arguments = "run", "founding", "--device", "cpu", "--shard"
    shards = [compat(*arguments, f"{n}/3", fresh=False) for n in (3, 1, 2)]
    assert all(shard.results["cells"] for shard in shards)
    merged = compat("report", *(shard.out for shard in shards), fresh=False)
    assert (merged.status, verdicts(merged.results)) == (0, verdicts(run.results))
