"""The commands and the plugin, in an interpreter that `windows/sitecustomize.py` has changed."""

import json
import ntpath
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest

from vllm_compat.checks.signature import check
from vllm_compat.cli import COMMANDS
from vllm_compat.core import cache

pytestmark = pytest.mark.slow

RELEASE = {"vllm/__init__.py": "class LLM:\n    def __init__(self, model):\n        pass\n"}
CLIENT = "# 模型\nimport vllm\nvllm.LLM('m', größe=1)\n"
WINDOWS = {"PYTHONPATH": str(Path(__file__).parent / "windows"), "PYTHONIOENCODING": "cp1252"}


@pytest.fixture
def python(index, tmp_path):
    index.publish("vllm", "1.0", RELEASE)
    (tmp_path / "src/client").mkdir(parents=True)
    (tmp_path / "src/client/app.py").write_text(CLIENT, encoding="utf-8")

    def run(*arguments):
        command, variables = [sys.executable, *map(str, arguments)], {**os.environ, **WINDOWS}
        ran = subprocess.run(command, env=variables, capture_output=True, encoding="cp1252")
        assert "Traceback" not in ran.stderr, ran.stderr
        return ran

    return run


@pytest.fixture
def command(python):
    return lambda *arguments: python("-m", "vllm_compat", *arguments)


def results(folder="vllm-compat-results"):
    return json.loads(Path(folder, "results.json").read_bytes())


def test_every_module_of_the_host_can_be_imported(python):
    walk = """
import importlib, pkgutil, vllm_compat
for module in pkgutil.walk_packages(vllm_compat.__path__, "vllm_compat."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
print(vllm_compat.core.processes.sys.platform)
"""
    assert python("-c", walk).stdout == "win32\n"


def test_help(python):
    each = f"""
import contextlib, vllm_compat.cli
for name in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        vllm_compat.cli.main([name, "--help"])
"""
    assert python("-c", each).stdout.count("usage:") == len(COMMANDS)


def test_source_is_checked_and_its_results_are_merged_and_compared(command):
    assert command("api", "src/client", "--vllm", "1.0", "--out", "first").returncode == 1
    (cell,), (finding,) = results("first")["cells"], results("first")["findings"]
    assert (finding["name"], cell["details"]["root"]) == ("größe", "src/client")
    assert command("report", "first", "--out", "second").returncode == 1
    assert Path("second", finding["repro"]).is_file()
    assert command("diff", "first", "second").returncode == 0


def test_a_client_on_another_drive_keeps_its_whole_path(monkeypatch):
    monkeypatch.setattr(check, "os", types.SimpleNamespace(path=ntpath, sep="\\"))
    assert check.root_of("D:\\work\\client") == "D:/work/client"


def test_a_finding_that_cannot_be_confirmed_stands(command):
    assert command("api", "src/client", "--vllm", "1.0", "--confirm").returncode == 1
    (finding,) = results()["findings"]
    assert "Linux" in finding["details"]["confirmation"]


def test_a_report_is_triaged_from_the_sources(command):
    Path("report.txt").write_text(
        "vllm==1.0\nTraceback (most recent call last):\n"
        '  File "C:\\work\\app.py", line 3, in <module>\n'
        "    vllm.LLM('m', größe=1)\n"
        "TypeError: LLM.__init__() got an unexpected keyword argument 'größe'\n",
        encoding="utf-8",
    )
    ran = command("triage", "report.txt", "--no-run", "--client", "src/client")
    assert (ran.returncode, results()["triage"]["layer"]) == (1, "client"), ran.stderr


def test_the_cache_is_listed_and_cleared(command):
    command("api", "src/client", "--vllm", "1.0")
    assert list(cache.root().glob("verdicts/*.json"))
    (cache.section("environments") / "vllm-1.0-0").mkdir()
    (cache.section("environments") / "vllm-1.0-0.use").touch()
    assert "half built" in command("cache", "list").stdout
    assert [command("cache", action).returncode for action in ("prune", "clear")] == [0, 0]
    assert not [*cache.root().glob("*/*.json"), *cache.root().glob("environments/*-0")]


def test_cells_that_run_vllm_are_untested_and_say_why(command, model):
    Path("chat.jinja").write_text("{{ messages }}")
    subjects = ["--model", model(), "--template", "chat.jinja", "--check=load", "--check=template"]
    assert command("run", *subjects, "--vllm", "1.0", "--device", "cpu").returncode == 3
    cells = results()["cells"]
    assert {cell["check"] for cell in cells} == {"load", "template"}
    assert all(cell["status"] == "untested" and "Linux" in cell["reason"] for cell in cells)
    assert not list(cache.root().glob("environments/vllm-*"))


@pytest.mark.parametrize(
    ("setting", "summary"),
    [
        ("", "1 passed in"),
        ("compat_matrix = matrix.toml\naddopts = --allow-untested", "2 passed, 1 skipped in"),
    ],
)
def test_a_users_own_tests_run(python, model, setting, summary):
    model()
    Path("fits.py").write_text("import vllm\nvllm.LLM('m')")
    groups = '[[group]]\nclients = "fits.py"\n[[group]]\nmodels = "./chat"\nchecks = "load"'
    Path("matrix.toml").write_text(f'vllm = "1.0"\n{groups}')
    Path("pytest.ini").write_text(f"[pytest]\n{setting}")
    Path("test_own.py").write_text("def test_own():\n    assert 1 + 1 == 2")
    ran = python("-m", "pytest", "-q")
    assert (ran.returncode, summary in ran.stdout) == (0, True), ran.stdout
