"""The recorded table against the real releases."""

import contextlib
import json
import os
import random
import subprocess
from pathlib import Path

import pytest

from vllm_compat.checks.context import Context
from vllm_compat.checks.serve.parser import Parser
from vllm_compat.core import cache
from vllm_compat.core.settings import Settings
from vllm_compat.runtime.environments import building
from vllm_compat.runtime.environments.environment import Request
from vllm_compat.runtime.workers import Worker
from vllm_compat.table import real_parsers, recording, records
from vllm_compat_worker import protocol

FURTHER = [pytest.param(v, marks=pytest.mark.thorough) for v in ("0.5.3", "0.8.5", "0.11.0")]


@pytest.fixture(scope="module", params=["latest", *FURTHER])
def release(request, newest):
    return request.param.replace("latest", newest)


@pytest.fixture
def job(release):
    with (
        building.use(Request(release), print, "cpu") as environment,
        contextlib.closing(Worker(environment, "cpu")) as worker,
        worker.job(300) as job,
    ):
        yield job


def test_the_source_shows_what_the_release_has(release, job):
    read = recording.release_names(release)
    assert read[records.ARCHITECTURE] == set(job.call(protocol.describe_release())["architectures"])
    flags = real_parsers.flags_of(Parser(job, protocol.SERVE), {"-O", "--config", "--max-model"})
    negations = {f"--no-{flag[2:]}" for flag in read[records.FLAG]}
    assert read[records.FLAG] - negations == flags - negations


def test_every_kind_of_row_holds_on_the_real_release(release, job):
    """Each sample has names that the table gives the release, and names that it denies it."""
    table = records.load()
    if release not in table.parsed:
        pytest.skip(f"The table does not have vLLM {release} yet")
    parser, parsers = Parser(job, protocol.SERVE), job.call(protocol.describe_parsers())
    registered = job.call(protocol.describe_release())["architectures"]
    flags = real_parsers.flags_of(parser, table.names[records.FLAG])
    script = [job.worker.environment.python, Path(__file__).parent / "samples/declared_fields.py"]
    variables = {**os.environ, "PYTHONPATH": str(cache.worker_folder().parent)}
    fields = json.loads(subprocess.check_output(script, env=variables).splitlines()[-1])
    is_there = {
        records.ARCHITECTURE: registered.__contains__,
        records.FLAG: flags.__contains__,
        records.VARIABLE: lambda name: job.call(protocol.read_variable(name, None))["is_read"],
        records.TOOL_PARSER: parsers["tool"].__contains__,
        records.REASONING_PARSER: parsers["reasoning"].__contains__,
        records.REQUEST_FIELD: fields["request"].__contains__,
        records.REPLY_FIELD: fields["reply"].__contains__,
    }
    for kind in records.KINDS:
        present = table.names_of(kind, release)
        for names, expected in ((present, True), (table.names[kind].keys() - present, False)):
            count = min(len(names), 5 if kind == records.VARIABLE else 100)
            sample = random.Random(0).sample(sorted(names), count)
            assert [name for name in sample if is_there[kind](name) != expected] == [], kind


def test_the_recorded_defaults_are_the_real_ones_without_those_drawn_at_random(release):
    table = records.load()
    if release not in table.parsed:
        pytest.skip(f"The table does not have vLLM {release} yet")
    recorded = table.defaults_of(release)
    with contextlib.closing(Context(Settings(), "cpu", print)) as context:
        real_parsers.record(table, release, context)
    assert table.defaults_of(release) == recorded
    assert len(recorded) > 50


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
