"""Faults are injected through an extra module in a copy of the real worker."""

import shutil
import sys
import threading

import psutil
import pytest

from vllm_compat.core import cache
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Killed
from vllm_compat.runtime.environments.environment import Environment
from vllm_compat.runtime.workers import Worker
from vllm_compat_worker.protocol import Call

FAULTS = """
import ctypes, os, subprocess, time
def echo(value): print("noise"); return value
def hang(): time.sleep(600)
def segfault(): ctypes.string_at(0)
def leave(): os._exit(7)
def spawn():
    # As a daemon does: in a session of its own, and without its parent.
    daemon = "setsid sleep 600 > /dev/null & echo $!"
    return [subprocess.Popen(["sleep", "600"]).pid, int(subprocess.check_output(daemon, shell=True))]
def wrapped():
    try: None.size
    except AttributeError as error: raise ValueError from error
def refuse(): raise ValueError("not this")
def download(offline):
    from huggingface_hub import hf_hub_download
    with open(hf_hub_download("org/model", "version.txt", local_files_only=offline)) as file:
        return file.read()
"""


def probe(name, **arguments):
    return Call("faults", name, arguments)


@pytest.fixture
def worker(tmp_path, monkeypatch):
    folder = shutil.copytree(cache.worker_folder(), tmp_path / "worker")
    (folder / "probes/faults.py").write_text(FAULTS)
    monkeypatch.setattr(cache, "worker_folder", lambda: folder)
    worker = Worker(Environment(sys.executable, "3", {}, False), "cuda")
    yield worker
    worker.close()


@pytest.mark.parametrize(
    ("fault", "seconds", "ending"),
    [("hang", 0.2, "timeout"), ("segfault", 60, "SIGSEGV"), ("leave", 60, "exit")],
)
def test_a_dead_or_silent_job_is_a_result_and_the_next_one_runs(worker, fault, seconds, ending):
    with worker.job(seconds) as job, pytest.raises(Crash) as crash:
        job.call(probe(fault))
    assert crash.value.ending == ending
    with worker.job(60) as job:
        assert job.call(probe("echo", value="é" * 10**6)) == "é" * 10**6


@pytest.mark.parametrize(
    ("fault", "kind", "is_refusal"),
    [("wrapped", "AttributeError", False), ("refuse", "ValueError", True)],
)
def test_the_root_cause_comes_back(worker, fault, kind, is_refusal):
    with worker.job(60) as job, pytest.raises(Crash) as crash:
        job.call(probe(fault))
    assert (crash.value.type, crash.value.is_refusal, crash.value.frames[-1].function) == (
        kind,
        is_refusal,
        fault,
    )


@pytest.mark.parametrize("ending", ["job", "host", "server"])
def test_nothing_that_a_job_started_outlives_it(worker, ending):
    job = worker.start_job(60, uses_vllm=False)
    pids = [job.pid, *job.call(probe("spawn"))]
    worker.send({"call": probe("hang")})
    if ending == "job":
        job.end()
    elif ending == "host":
        worker.stop()  # Closes the pipe, as the host's death would.
    else:
        psutil.Process(job.pid).parent().kill()
        with pytest.raises(Killed, match="SIGKILL"):
            worker.receive(60)
    assert not any(map(psutil.pid_exists, pids))
    assert worker.scratch.exists() == (ending != "host")


def test_a_job_that_is_killed_from_outside_is_no_crash_of_the_model(worker):
    with worker.job(60) as job:
        threading.Timer(0.2, psutil.Process(job.pid).kill).start()
        with pytest.raises(Killed, match="SIGKILL"):
            job.call(probe("hang"))


def test_a_job_reads_the_users_hub_cache_and_never_writes_to_it(index, mock_hub, request):
    mock_hub.publish({"version.txt": b"old"})
    mock_hub.value("__import__('huggingface_hub').snapshot_download('org/model')")
    before = mock_hub.users_files()
    mock_hub.publish({"version.txt": b"new"})
    with request.getfixturevalue("worker").job(60) as job:
        read = [job.call(probe("download", offline=offline)) for offline in (True, False)]
    assert (read, mock_hub.users_files()) == (["old", "new"], before)
