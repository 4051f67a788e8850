import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_compat.cli import main
from vllm_compat.core.results import CellResult, Outcome
from vllm_compat.inputs.models import Model
from vllm_compat.matrix import shards
from vllm_compat.matrix.cells import Cell
from vllm_compat.pytest_plugin import distributed
from vllm_compat.run.session import Judged
from vllm_compat.runtime.environments.environment import Request


@given(
    st.sets(st.tuples(st.integers(5, 9), st.sampled_from("abcde")), min_size=1), st.integers(1, 8)
)
def test_every_cell_is_in_one_shard_and_releases_stay_whole_where_they_can(pairs, count):
    cells = [
        Cell("load", Request(f"0.{minor}.0"), Model(name, name, None))
        for minor, name in sorted(pairs)
    ]
    parts = [shards.take(cells, f"{index}/{count}")[0] for index in range(1, count + 1)]
    assert sorted(cell.id for part in parts for cell in part) == sorted(cell.id for cell in cells)
    assert sum(map(bool, parts)) == min(count, len(cells))
    releases = [{cell.environment.vllm for cell in part} for part in parts]
    if count <= len(set().union(*releases)):
        assert sum(map(len, releases)) == len(set().union(*releases))


@pytest.mark.parametrize("spec", ["0/2", "3/2", "2", "a/b", "1/100000"])
def test_a_bad_shard_is_refused(index, model, capsys, spec):
    assert main(["run", "--model", str(model()), "--shard", spec]) == 2
    assert "like 2/3" in capsys.readouterr().err


def test_the_listing_has_one_shard_a_release(index, model, capsys):
    assert (
        main(
            ["run", "--model", str(model()), "--vllm", "0.5.3", "--vllm", "0.8.5", "--list-shards"]
        )
        == 0
    )
    listed = json.loads(capsys.readouterr().out)
    assert listed == [
        {"shard": "1/2", "name": "vllm 0.5.3"},
        {"shard": "2/2", "name": "vllm 0.8.5"},
    ]


def test_a_shard_without_work_is_green(index, model):
    assert main(["run", "--model", str(model()), "--vllm", "0.8.5", "--shard", "3/3"]) == 0


def test_files_travel_from_a_worker_that_shares_no_disk(tmp_path):
    (tmp_path / "far.json").write_bytes(b"\xff")
    outcome = Outcome("fail", "", copies={"repro/a/model/far.json": str(tmp_path / "far.json")})
    payload = distributed.pack(
        7, Judged(CellResult("a", "load", "fail", "", "1", "cpu"), outcome, None), True
    )
    (tmp_path / "far.json").unlink()
    position, judged = distributed.unpack(payload, lambda: tmp_path)
    with open(judged.outcome.copies["repro/a/model/far.json"], "rb") as copy:
        assert (position, copy.read()) == (7, b"\xff")
