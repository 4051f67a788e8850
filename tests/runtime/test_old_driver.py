"""A T4 whose driver stops at CUDA 12. The engines are left out, and only a release's CUDA is asked."""

import contextlib
import dataclasses
import functools
import sys
import tempfile

import pytest

from vllm_compat.checks.registry import CHECKS
from vllm_compat.cli import running
from vllm_compat.core.results import Outcome
from vllm_compat.core.settings import Settings
from vllm_compat.matrix import shards
from vllm_compat.report import markdown
from vllm_compat.report.merging import merge
from vllm_compat.run import old_driver, scheduling
from vllm_compat.run.output import Output
from vllm_compat.run.planning import plan
from vllm_compat.runtime import gpu_workers, gpus
from vllm_compat.runtime.environments import building
from vllm_compat.runtime.environments.environment import Environment

T4 = gpus.Gpu("Tesla T4", "535", (7, 5), 16 * gpus.GIB, 12, "GPU-t4")
REQUIRING = Settings(device="cuda", require_gpu=True, fresh=True)


@pytest.fixture
def run(index, model, monkeypatch, tmp_path):
    """Run both shards of a matrix and merge them. 0.11.0 is built for CUDA 13 here."""
    folder = str(model())

    def use(request, say, device):
        packages = {"vllm": request.vllm}
        return contextlib.nullcontext(Environment(sys.executable, "3", packages, False))

    def run(found, architectures="sm_75", falls_back=True):
        def load(cell, context):
            if card := context.gpu():
                cuda = "13.0" if cell.environment.vllm == "0.11.0" else "12.4"
                gpu_workers.require_fit(card, cuda, [architectures])
            return Outcome("pass", "It loads.")

        for name in ("load", "pooling"):
            monkeypatch.setattr(CHECKS[name], "run", load)
        for module in (gpus, scheduling):
            monkeypatch.setattr(module, "find_gpus", lambda: found)
        flags = {"vllm": ["0.8.5", "0.11.0"], "models": [folder], "checks": ["load"]}
        cells, parts = plan([], flags, REQUIRING), []

        def plan_for(card):  # Any further cell serves as the rehearsal.
            return [*cells, *(dataclasses.replace(cell, check="pooling") for cell in cells)]

        for number in (1, 2):
            taken, shard = shards.take(cells, f"{number}/2")
            output = Output(tmp_path / str(number), shard)
            if falls_back:
                reporting = functools.partial(running.reporting, output)
                old_driver.judge_all(taken, REQUIRING, print, reporting, plan_for)
            else:
                running.judge_cells(REQUIRING, output, taken)
            parts.append((output.save(), output.folder))
        return merge(parts)[0]

    monkeypatch.setattr(building, "use", use)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    return run


def verdicts(results):
    return [(cell.vllm, cell.check, cell.status, cell.evidence) for cell in results.cells]


def test_a_release_that_is_too_new_gets_the_cpus_verdict_and_a_rehearsal(run):
    results = run([T4])
    assert verdicts(results) == [
        ("0.8.5", "load", "pass", "gpu"),
        ("0.11.0", "load", "pass", "cpu"),
        ("0.11.0", "pooling", "pass", "cpu"),
    ]
    assert (results.exit_status, results.gaps) == (0, [])
    assert "was checked on the CPU. This release needs CUDA 13.0" in markdown.render(results)


def test_unless_that_is_asked_for_it_is_still_an_error(run):
    results = run([T4], falls_back=False)
    assert ([cell.status for cell in results.cells], results.exit_status) == (["pass", "error"], 3)


def test_any_other_trouble_with_the_gpu_is_still_an_error(run):
    assert {cell.status for cell in run("no NVIDIA GPU was found").cells} == {"error"}
    assert verdicts(run([T4], architectures="sm_90"))[0] == ("0.8.5", "load", "error", "gpu")
