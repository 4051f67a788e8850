import os
import subprocess

import pytest
from uv import find_uv_bin

from vllm_compat import cache


@pytest.fixture(scope="module")
def run(compat, root):
    return compat("run", root / "matrices/founding.toml", "--device", "cpu")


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


def test_uv_starts_a_reproduction_from_its_own_pins(run, tmp_path):
    (finding,) = run.findings(run.cell(template="templates/exported.jinja"), severity="error")
    script = tmp_path / "alone.py"
    script.write_text((run.out / finding["repro"]).read_text())
    variables = {"UV_CACHE_DIR": str(cache.section("uv")), **os.environ}
    command = [find_uv_bin(), "run", "--verbose", script]
    ran = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=variables)
    assert finding["error"] in ran.stderr[-1000:]
    assert "pyairports==" not in ran.stderr


def test_the_abandoned_package_is_never_installed(run):
    assert all("pyairports" not in e["packages"] for e in run.results["environments"])
