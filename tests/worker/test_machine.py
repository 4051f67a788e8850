"""Reproductions on a machine with another card, or with none."""

import subprocess
import sys
import types
from pathlib import Path

import pytest

from vllm_compat.checks.flags import flag_words
from vllm_compat.checks.model.miniature.client_run import ClientRun
from vllm_compat.checks.model.miniature.folder import ModelFolder
from vllm_compat.checks.model.miniature.options import portable
from vllm_compat.checks.model.miniature.trial import Trial
from vllm_compat.checks.script import literal
from vllm_compat.core.results import Outcome
from vllm_compat.inputs.models import Model
from vllm_compat.runtime.environments.environment import Environment
from vllm_compat.runtime.gpus import GIB, Gpu
from vllm_compat_worker import machine

H100 = Gpu("H100", "580", (9, 0), 80 * GIB)
FOUND_WITH = {"dtype": "bfloat16", "gpu_memory_utilization": 0.05}


@pytest.mark.parametrize(
    ("card", "own", "expected"),
    [
        ([9, 80 * GIB], {}, ["bfloat16", 0.05]),
        ([7, 16 * GIB], {}, ["float32", 0.25]),
        ([7, 16 * GIB], {"dtype": "bfloat16"}, ["bfloat16", 0.25]),
        (None, {}, ["float32", 0.5]),
    ],
)
def test_what_we_chose_for_one_card_is_chosen_again(monkeypatch, card, own, expected):
    monkeypatch.setattr(machine, "card_here", lambda: card)
    source = literal(portable(FOUND_WITH, Model("a", "a", None, options=own), H100))
    assert list(eval(source, vars(machine)).values()) == expected


def test_on_a_gpu_a_reproduction_spawns_and_leaves_cuda_alone():
    code = """
import os, sys
from vllm_compat_worker import machine
machine.card_here = lambda: [9, 1]
import vllm_compat_worker.prepare
print(os.environ["VLLM_WORKER_MULTIPROC_METHOD"], "torch" in sys.modules)
"""
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ran.stdout == "spawn False\n", ran.stderr


@pytest.mark.parametrize("driver", [None, types.SimpleNamespace(file=Path(__file__))])
def test_a_clients_reproduction_names_no_share_of_one_card(tmp_path, driver):
    environment = Environment(sys.executable, "3.11.0", {"vllm": "0.8.5"}, False)
    workspace = types.SimpleNamespace(environment=environment, gpu=H100)
    subject = ModelFolder(Model("arch:A", "a", None), tmp_path, False)
    trial = Trial(workspace, subject, FOUND_WITH)
    runnable = types.SimpleNamespace(driver=driver, path=tmp_path / "client.py")
    run = ClientRun(runnable, trial, environment, {"flags": flag_words(FOUND_WITH)}, FOUND_WITH)
    outcome = Outcome("fail", "")
    text, _, carried = outcome.files[run.script().write("a", "repro", "", outcome)].partition(
        "\n#: "
    )
    assert ("0.05" in text, "share_here(4_294_967_296)" in text) == (False, True)
    assert "machine import share_here" in carried
