"""Real uv against a loopback index, with cells that only note what is on disk."""

import contextlib
import time

import pytest

from vllm_compat.checks.context import Context
from vllm_compat.core.settings import Settings
from vllm_compat.inputs.models import Model
from vllm_compat.matrix.cells import Cell
from vllm_compat.run import scheduling
from vllm_compat.runtime.environments import storage
from vllm_compat.runtime.environments.environment import Request

pytestmark = pytest.mark.slow

A, B = (Model(f"arch:{name}", name, None) for name in "AB")
RELEASES = ("0.5.3", "0.8.4", "0.8.5", "0.10.0")


def built():
    return {folder.name.split("-")[1] for folder in storage.folders() if storage.read(folder)}


@pytest.fixture
def run(index):
    for name, version in (("transformers", "4.44"), ("setuptools", "77")):
        index.publish(name, version)

    def run(releases, judge):
        cells = [Cell("load", Request(release), A) for release in releases]
        with contextlib.closing(Context(Settings(jobs=1), "cpu", print)) as context:
            scheduling.run_units(cells, context, lambda unit: judge(context, unit[0].environment))

    return run


def test_a_release_is_finished_before_the_next_and_a_models_cells_stay_together():
    asked = [("load", "1", A), ("load", "2", A), ("load", "1", B), ("pooling", "1", A)]
    cells = [Cell(check, Request(release), model) for check, release, model in asked]
    assert list(scheduling.units(cells).values()) == [
        [[cells[0], cells[3]], [cells[2]]],
        [[cells[1]]],
    ]


def test_the_next_environment_is_built_while_this_one_runs(run):
    def wait_for_both(context, request):
        deadline = time.monotonic() + 120
        while built() != set(RELEASES[:2]):
            assert time.monotonic() < deadline
            time.sleep(0.05)

    run(RELEASES[:2], wait_for_both)


def test_a_long_run_stays_under_the_cap_and_keeps_what_it_is_using(run, monkeypatch):
    monkeypatch.setenv(storage.CAP_VARIABLE, "0")

    def use(context, request):
        context.environment(request)
        assert request.vllm in built()

    run(RELEASES, use)
    assert RELEASES[0] not in built()
