"""Reproductions on a machine with another card, or with none."""

import subprocess
import sys

import pytest

from vllm_compat.checks.model.engine.portable import portable
from vllm_compat.checks.script import literal
from vllm_compat.inputs.models import Model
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
