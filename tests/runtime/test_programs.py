"""FlashInfer runs `ninja` from the PATH, and vLLM's wheel has it installed into the environment."""

import os
import sys
import venv
from pathlib import Path

import pytest

from vllm_compat.runtime.environments import building
from vllm_compat.runtime.environments.environment import Environment
from vllm_compat.runtime.workers import Worker
from vllm_compat_worker import protocol
from vllm_compat_worker.programs import put_on_path

CLIENT = """
import pathlib, shutil
found = [str(shutil.which(name)) for name in ("ninja", "python", "own-tool", "sh")]
pathlib.Path("found").write_text("\\n".join(found))
"""


def add_program(folder, name):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text("#!/bin/sh\n")
    (folder / name).chmod(0o755)


@pytest.fixture
def find(tmp_path, monkeypatch):
    """What a script finds that is run by a worker in one environment, and by another's Python."""
    for name in ("base", "layer"):
        venv.create(tmp_path / name, symlinks=True)
    building._stack(tmp_path / "layer", tmp_path / "base")
    add_program(tmp_path / "base/bin", "ninja")
    add_program(tmp_path / "layer/bin", "own-tool")
    add_program(tmp_path / "users", "ninja")
    monkeypatch.setenv("PATH", f"{tmp_path}/users:{os.environ['PATH']}")
    (tmp_path / "client.py").write_text(CLIENT)
    # Under -S the script has no sitecustomize, and so shows the worker's own PATH.
    (tmp_path / "bare").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    (tmp_path / "bare").chmod(0o755)

    def find(worker_in, python):
        worker = Worker(Environment(f"{tmp_path}/{worker_in}/bin/python", "3", {}, False), "cuda")
        script = tmp_path / "client.py"
        call = protocol.run_client(
            str(tmp_path / python), "cuda", worker.scratch, script, None, {}, tmp_path
        )
        try:
            with worker.job(60, uses_vllm=False) as job:
                assert job.call(call) == {"status": 0}
        finally:
            worker.close()
        *found, shell = (tmp_path / "found").read_text().splitlines()
        assert Path(shell).is_absolute()  # The user's PATH still follows.
        return [name.removeprefix(f"{tmp_path}/") for name in found]

    return find


def test_a_worker_finds_its_environments_programs_first(find):
    assert find("base", "bare") == ["base/bin/ninja", "base/bin/python", "None"]


@pytest.mark.parametrize(("worker_in", "python"), [("layer", "bare"), ("base", "layer/bin/python")])
def test_a_layer_has_its_own_programs_and_then_its_bases(find, worker_in, python):
    assert find(worker_in, python) == ["base/bin/ninja", "layer/bin/python", "layer/bin/own-tool"]


def test_a_system_pythons_folder_keeps_its_place(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", f"{tmp_path}/usr/bin/python3")
    monkeypatch.setattr(sys, "path", [f"{tmp_path}/home/.local/lib/python3.11/site-packages"])
    monkeypatch.setenv("PATH", f"/cuda/bin:{tmp_path}/usr/bin")
    put_on_path()
    assert os.environ["PATH"] == f"{tmp_path}/home/.local/bin:/cuda/bin:{tmp_path}/usr/bin"
