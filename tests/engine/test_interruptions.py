"""Real runs, ended from outside."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil
import pytest


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:
        # Shorter than `tmp_path`, since engines put sockets under it.
        temporary = stack.enter_context(tempfile.TemporaryDirectory())

        def run(*arguments):
            command = [sys.executable, "-m", "vllm_compat", "run", *arguments]
            host = subprocess.Popen(
                [*command, "--device=cpu", "--check=load", "--jobs=1", "--out", tmp_path / "out"],
                stderr=subprocess.PIPE,
                text=True,
                env={**os.environ, "TMPDIR": temporary},
                # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
                preexec_fn=functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
            )
            stack.enter_context(host)
            stack.callback(host.kill)
            return host

        run.temporary = Path(temporary)
        run.results = lambda: json.loads((tmp_path / "out/results.json").read_text())
        yield run


def end(host, ending, temporary):
    started = psutil.Process(host.pid).children(recursive=True)
    assert started
    assert list(temporary.glob("vllm-compat-*"))
    host.send_signal(ending)
    assert "Traceback" not in host.stderr.read()
    assert host.wait() == (-ending if ending == signal.SIGKILL else 130)
    deadline = time.monotonic() + 20
    while left := list(filter(is_alive, started)):
        assert time.monotonic() < deadline, left
        time.sleep(0.05)
    assert not list(temporary.glob("vllm-compat-*"))


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def is_listening(process):
    with contextlib.suppress(psutil.Error):
        is_server = any("run_driver" in word for word in process.cmdline())
        return is_server and any(c.status == psutil.CONN_LISTEN for c in process.net_connections())
    return False


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_finished_cells_are_kept_and_a_rerun_goes_on_from_them(start, ending):
    models = [f"--model=arch:{name}ForCausalLM" for name in ("Llama", "Qwen2", "Gemma")]
    # With this key, no earlier run has their verdicts.
    arguments = ["--vllm=0.5.3", *models, f"--config=made_for=run-{uuid.uuid4()}"]
    host = start(*arguments)
    assert any(line.startswith("[1/") for line in host.stderr)
    end(host, ending, start.temporary)
    kept = start.results()
    assert {cell["status"] for cell in kept["cells"]} == {"pass"}
    assert len(kept["cells"]) + len(kept["unfinished"]) == 3
    assert start(*arguments).wait() == 0
    cells = start.results()["cells"]
    assert [cell["status"] for cell in cells] == ["pass"] * 3
    assert (cells[0]["reused"], cells[-1]["reused"]) == (True, False)


@pytest.mark.thorough
def test_a_killed_run_leaves_no_server(start):
    host = start("--model=arch:LlamaForCausalLM", "--vllm=0.8.5", "--client=openai", "--fresh")
    while not any(map(is_listening, psutil.Process(host.pid).children(recursive=True))):
        assert host.poll() is None, host.stderr.read()
        time.sleep(0.05)
    end(host, signal.SIGKILL, start.temporary)
    assert [(cell["client"], cell["status"]) for cell in start.results()["cells"]] == [
        (None, "pass")
    ]


@pytest.mark.parametrize(("kills", "status"), [(1, "pass"), (2, "error")])
def test_a_killed_worker_is_started_once_more(start, kills, status):
    models = ["--model=arch:Qwen2ForCausalLM", "--model=arch:GemmaForCausalLM"]
    host, killed = start(*models, "--vllm=0.8.5", "--fresh"), []
    while len(killed) < kills:
        assert host.poll() is None
        # Under each supervisor is the worker, which at first is busy with the self-test.
        for supervisor in psutil.Process(host.pid).children():
            with contextlib.suppress(psutil.Error):
                if "vllm_compat_worker" in " ".join(supervisor.cmdline()):
                    for worker in set(supervisor.children()) - set(killed):
                        worker.kill()
                        killed.append(worker)
        time.sleep(0.2)
    assert "killed by SIGKILL" in host.stderr.read()
    first, second = start.results()["cells"]
    assert (first["status"], second["status"]) == (status, "pass")
    assert ("SIGKILL" in first["reason"]) == (status == "error")
