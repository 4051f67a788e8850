"""A check is one file and one line. This adds the one of CONTRIBUTING.md to a copy of the source."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CELL, CODE = "todo[client.py, vllm 0.8.5]", "todo.left"


@pytest.fixture
def run(root, index, tmp_path, monkeypatch):
    checks = shutil.copytree(root / "compat", tmp_path / "compat") / "vllm_compat/checks"
    page = (root / "CONTRIBUTING.md").read_text()
    source, line = re.search(r"(?s)```python\n(.*?)```\s+Add the line `(.*?)`", page).groups()
    (checks / "todo.py").write_text(source)
    registry = checks / "registry.py"
    registry.write_text(registry.read_text().replace("CLASSES = [\n", f"CLASSES = [\n{line}\n"))
    Path("client.py").write_text("import vllm\n# TODO: vllm moved this\n")
    Path("clean.py").write_text("import vllm\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "compat"))
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)

    def run(*arguments):
        return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)

    return run


def test_it_has_a_flag_and_is_in_every_report(run):
    assert "todo" in run("-m", "vllm_compat", "run", "--help").stdout
    clients = ["--client=client.py", "--client=clean.py"]
    ran = run("-m", "vllm_compat", "run", *clients, "--vllm=0.8.5", "--check=todo", "--out=out")
    assert (ran.returncode, CODE in ran.stdout) == (1, True), ran.stderr
    cells = json.loads(Path("out/results.json").read_text())["cells"]
    assert [(c["id"], c["status"], c["evidence"]) for c in cells] == [
        (CELL, "fail", "source"),
        ("todo[clean.py, vllm 0.8.5]", "pass", "source"),
    ]
    for name in ("json", "md", "html", "junit.xml", "sarif"):
        assert CODE in Path(f"out/results.{name}").read_text(), name


def test_a_matrix_file_names_it_and_pytest_runs_it(run):
    Path("matrix.toml").write_text(
        'vllm = "0.8.5"\nclients = ["client.py", "clean.py"]\nchecks = "todo"\n'
        f'[[expect]]\ncheck = "todo"\nclient = "client.py"\ncode = "{CODE}"\nreason = "later"\n'
    )
    ran = run("-m", "pytest", "--compat-matrix=matrix.toml", "-m", "source", "-v", "-n", "2")
    assert f"XFAIL vllm-compat::{CELL}" in ran.stdout, ran.stdout
    assert "1 passed, 1 xfailed" in ran.stdout


def test_the_docs_and_the_schema_follow(run, root, tmp_path):
    shutil.copytree(root / "docs", tmp_path / "docs")
    assert run(root / ".ci/generate.py", tmp_path).returncode == 0
    assert f"`{CODE}`" in (tmp_path / "docs/results.md").read_text()
    schema = (tmp_path / "compat/vllm_compat/schemas/matrix.json").read_text()
    assert ('"todo"' in schema, f'"{CODE}"' in schema) == (True, True)
