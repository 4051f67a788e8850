"""Faults of the machine, injected into runs that only read source."""

import errno
import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from vllm_compat import api
from vllm_compat.cli import main
from vllm_compat.core.crash import Crash
from vllm_compat.run.session import Session
from vllm_compat.runtime.environments import building
from vllm_compat.runtime.environments.environment import Request
from vllm_compat.runtime.index import http, projects

pytestmark = pytest.mark.slow

BUILD = """
from vllm_compat.runtime.environments import building
from vllm_compat.runtime.environments.environment import Request
with building.use(Request("0.8.5"), lambda line: print(line, flush=True)) as environment:
    print(environment.python)
"""


@pytest.fixture
def client(index, tmp_path):
    for version, source in (("1.0", "def old(): ..."), ("2.0", "")):
        index.publish("vllm", version, {"vllm/__init__.py": source})
    (tmp_path / "app.py").write_text("from vllm import old")
    return ["api", "app.py", "--vllm", ">=1", "--out", "out"]


@pytest.fixture
def installable(index):
    index.publish("transformers", "4.44.0", uploaded="2024-01-01")
    index.publish("setuptools", "77.0.1", uploaded="2024-01-01")


def statuses(folder="out"):
    return [cell.status for cell in api.read_results(folder).cells]


def test_the_python_interface_gives_the_commands_results(client):
    results = api.run(clients="app.py", vllm=["1.0", "2.0"], out="out")
    assert (results.exit_status, [f.name for f in results.findings.values()]) == (1, ["old"])
    assert api.read_results("out") == results
    with pytest.raises(api.UsageError, match="did you mean 'cuda'"):
        api.run(clients="app.py", device="cude")


def test_a_full_disk_keeps_what_was_written_and_a_rerun_goes_on(client, monkeypatch, capsys):
    write = Path.write_bytes

    def fill(path, data):
        if path.parent.name == "out" and (path.parent / "results.json").exists():
            write(path, data[:9])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    with monkeypatch.context() as full:
        full.setattr(Path, "write_bytes", fill)
        assert main(client) == 3
    assert "No space left" in capsys.readouterr().err
    assert (statuses(), [path.name for path in Path("out").iterdir() if path.is_file()]) == (
        ["pass"],
        ["results.json"],
    )
    assert (main(client), statuses()) == (1, ["pass", "fail"])


@pytest.mark.parametrize("failure", [429, 503, "cut", "slow"])
def test_a_failing_index_is_never_an_incompatibility(client, index, monkeypatch, failure):
    projects.releases("vllm")
    monkeypatch.setattr(http, "TIMEOUT", (5, 0.2))
    index.failures = [failure] * 100
    assert (main(client), statuses()) == (3, ["error", "error"])


@pytest.mark.parametrize("failure", [429, 503, "cut"])
def test_an_index_that_fails_under_uv_is_no_conflict(installable, index, monkeypatch, failure):
    index.publish("client", "1.0", uploaded="2024-01-01")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    projects.releases("vllm")
    for request in (Request("0.8.5"), Request("0.8.5", extras=("client==1.0",))):
        index.failures = [failure] * 1000
        with pytest.raises(api.HarnessError), building.use(request, print):
            pass
        index.failures = []
        with building.use(request, print) as environment:
            assert ("client" in environment.packages) == bool(request.extras)


def test_a_full_cache_costs_no_verdict(client, monkeypatch):
    write = Path.write_bytes

    def fill(path, data):
        if "cache" in path.parts:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", fill)
    assert (main(client), statuses()) == (1, ["pass", "fail"])


@pytest.fixture
def interrupt(monkeypatch):
    """Ctrl-C, as the cell of this release begins."""
    judge = Session.judge

    def at(release):
        def judge_or_stop(session, cell):
            if cell.environment.vllm == release:
                raise KeyboardInterrupt
            return judge(session, cell)

        monkeypatch.setattr(Session, "judge", judge_or_stop)

    return at


def test_an_interrupted_run_says_that_it_is_incomplete(client, interrupt):
    interrupt("2.0")
    assert (main(client), statuses()) == (130, ["pass"])
    assert "did not finish 1 of its cells" in Path("out/results.md").read_text()
    assert main(["report", "out", "--out", "again"]) == 3
    interrupt(None)
    assert main(["api", "app.py", "--vllm", "2.0", "--out", "rest"]) == 1
    main(["report", "out", "rest", "--out", "whole"])
    assert (api.read_results("whole").gaps, statuses("whole")) == ([], ["pass", "fail"])


def test_a_run_that_judged_nothing_leaves_the_earlier_results(client, interrupt):
    main(client)
    interrupt("1.0")
    assert (main(client), statuses()) == (130, ["pass", "fail"])


def test_warm_caches_need_no_index(client, installable, index, forget, monkeypatch):
    def work():
        with building.use(Request("0.8.5"), print) as environment:
            return main([*client, "--fresh"]), statuses(), environment

    online = work()
    index.failures = [503] * 1000
    monkeypatch.setattr(projects, "LISTING_LIFETIME", -1)
    forget()
    assert work() == online


def test_two_runs_share_one_cache(installable):
    runs = [
        subprocess.Popen([sys.executable, "-c", BUILD], stdout=subprocess.PIPE, text=True)
        for _ in range(2)
    ]
    said = [run.communicate()[0].splitlines() for run in runs]
    assert said[0][-1] == said[1][-1]
    assert sum("installed in" in line for lines in said for line in lines) == 1


def test_a_killed_build_leaves_no_process_and_is_not_trusted(installable, index):
    index.stall = ".whl"
    with subprocess.Popen([sys.executable, "-c", BUILD], stdout=subprocess.DEVNULL) as host:
        assert index.stalled.wait(120)
        children = psutil.Process(host.pid).children(recursive=True)
        host.kill()
    _, left = psutil.wait_procs(children, timeout=10)
    assert children
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)
    index.stall = None
    with building.use(Request("0.8.5"), print) as environment:
        assert environment.packages["vllm"] == "0.8.5"


def test_tokens_reach_no_message_and_no_result(index, model, monkeypatch, tmp_path):
    monkeypatch.setenv("MY_API_KEY", "a-long-private-value")
    text = "a-long-private-value at https://me:hunter2@host/ with hf_" + "x" * 34
    crash = Crash.from_json({"type": "OSError", "message": text, "frames": []})
    assert crash.summary == "OSError: [hidden] at https://host/ with [hidden]"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    main(
        [
            "run",
            "--model",
            str(model()),
            "--option",
            "hf_token=hunter2",
            "--device",
            "cuda",
            "--out",
            "out",
        ]
    )
    assert json.loads((tmp_path / "out/results.json").read_text())["cells"]
    assert not any("hunter2" in path.read_text() for path in (tmp_path / "out").iterdir())
