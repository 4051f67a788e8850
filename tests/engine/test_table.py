"""The recorded table against the real releases."""

import contextlib

import pytest

from vllm_compat.runtime.environments import building
from vllm_compat.runtime.environments.environment import Request
from vllm_compat.runtime.workers import Worker
from vllm_compat.table import recording, records
from vllm_compat_worker import protocol

FURTHER = [pytest.param(v, marks=pytest.mark.thorough) for v in ("0.5.3", "0.8.5", "0.11.0")]


@pytest.mark.parametrize("release", ["latest", *FURTHER])
def test_the_source_shows_what_the_release_has(release, newest):
    release = release.replace("latest", newest)
    with (
        building.use(Request(release), print, "cpu") as environment,
        contextlib.closing(Worker(environment, "cpu")) as worker,
        worker.job(300) as job,
    ):
        flags = job.call(protocol.describe_flags(protocol.SERVE))
        architectures = job.call(protocol.describe_release())["architectures"]
    read = recording.release_names(release)
    assert read[records.ARCHITECTURE] == set(architectures)
    negations = {f"--no-{flag[2:]}" for flag in read[records.FLAG]}
    assert read[records.FLAG] - negations == flags.keys() - negations - {"-h", "--help"}


def test_a_recorded_cell_is_held_against_a_fresh_run(tmp_path):
    table = records.load()
    run = table.runs["0.8.5"]
    wrong = records.Verdict("fail", "Made up.")
    run.verdicts = {"Qwen3ForCausalLM": run.verdicts["Qwen3ForCausalLM"], "GPT2LMHeadModel": wrong}
    table.runs = {"0.8.5": run}
    assert sorted(recording.rerun_sample(table, 2, 0, tmp_path, print)) == [
        ("GPT2LMHeadModel", "0.8.5", "fail", "pass"),
        ("Qwen3ForCausalLM", "0.8.5", "pass", "pass"),
    ]
    recording.add_results(table, tmp_path / "0.8.5")
    assert table.runs["0.8.5"].verdicts["Qwen3ForCausalLM"] == run.verdicts["Qwen3ForCausalLM"]
