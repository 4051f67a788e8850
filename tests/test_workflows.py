import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[1]
WORKFLOWS = {
    path.stem: yaml.safe_load(path.read_text()) for path in ROOT.glob(".github/workflows/*.yml")
}
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
JOBS = [job for workflow in WORKFLOWS.values() for job in workflow["jobs"].values()]


def test_no_expression_is_spliced_into_a_shell_line():
    scripts = [
        step["run"] for job in [*JOBS, ACTION["runs"]] for step in job["steps"] if "run" in step
    ]
    assert len(scripts) > 5
    assert not [script for script in scripts if "${{" in script]


@pytest.mark.parametrize("name", WORKFLOWS)
def test_strangers_start_only_hosted_runners(name):
    triggers = set(WORKFLOWS[name][True])  # YAML reads the key `on` so.
    runners = {job["runs-on"] for job in WORKFLOWS[name]["jobs"].values()}
    assert runners == {"ubuntu-latest"} or triggers <= {"schedule", "workflow_dispatch"}


def test_every_action_runs_on_node_24():
    first = {"checkout": 5, "setup-python": 6, "restore": 5, "save": 5, "setup-micromamba": 3}
    first |= {"upload-artifact": 6, "download-artifact": 7}
    first |= {"upload-pages-artifact": 5, "deploy-pages": 5}
    uses = {step.get("uses", "./") for job in [*JOBS, ACTION["runs"]] for step in job["steps"]}
    used = [name.rpartition("/")[2].split("@v") for name in uses - {"./"}]
    assert {name for name, _ in used} == first.keys()
    assert not [name for name, major in used if int(major) < first[name]]


def action_step(name):
    return next(step for step in ACTION["runs"]["steps"] if step.get("name") == name)


@pytest.fixture
def act(tmp_path):
    """Run a step of the action where Python starts only if it is told where its library is."""
    needs_library = f'[[ "$LD_LIBRARY_PATH" = "{tmp_path}/tool/lib:/theirs" ]] || exit 127'
    programs = {
        "tool/bin/python": f'[ "$1" = -m ] || exec "{sys.executable}" "$@"',
        "vllm-compat/bin/pip": "",
        "vllm-compat/bin/vllm-compat": 'echo "$@"; exit "$STATUS"',
    }
    for name, code in programs.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{needs_library}\n{code}\n")
        (tmp_path / name).chmod(0o755)

    def act(name, **given):
        step = action_step(name)
        variables = {"PATH": os.environ["PATH"], **dict.fromkeys(step["env"], ""), "STATUS": "0"}
        variables |= {"RUNNER_TEMP": str(tmp_path), "GITHUB_OUTPUT": f"{tmp_path}/output"}
        variables |= {"LD_LIBRARY_PATH": "/theirs", "OUT": ".", "OLD_DRIVER": "error"}
        variables |= {"MATRIX": "quickstart"}
        if "PYTHON" in step["env"]:
            variables["PYTHON"] = f"{tmp_path}/tool/bin/python"
        (tmp_path / "output").write_text("")
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
        return subprocess.run(
            command, cwd=tmp_path, env=variables | given, capture_output=True, text=True
        )

    return act


@pytest.mark.parametrize("step", ["Install vllm-compat", "Run the matrix"])
def test_python_finds_its_library_outside_the_hosted_tool_cache(act, step):
    assert act(step).returncode == 0


@pytest.mark.parametrize(
    ("status", "cells", "environments", "is_saved"),
    [
        (0, ["pass"], [{}], True),
        (1, ["fail", "unsupported"], [{}], True),
        (1, ["fail", "error"], [{}], False),
        (3, ["error"], [], False),
        (2, ["pass"], [{}], False),  # These results are an earlier run's.
        (0, ["pass"], [], False),
    ],
)
def test_only_whole_environments_are_cached(act, tmp_path, status, cells, environments, is_saved):
    results = {"cells": [{"status": cell} for cell in cells], "environments": environments}
    (tmp_path / "results.json").write_text(json.dumps(results))
    assert act("Run the matrix", STATUS=str(status)).returncode == status
    assert (tmp_path / "output").read_text() == "installed=true\n" * is_saved
    output = f"steps.{action_step('Run the matrix')['id']}.outputs.installed == 'true'"
    assert output in action_step("Keep the environments")["if"]


def test_the_shipped_workflow_gets_past_an_old_driver_and_still_requires_a_gpu(act):
    (step,) = [s for s in WORKFLOWS["matrix"]["jobs"]["check"]["steps"] if s.get("uses") == "./"]

    def flags(old_driver):
        printed = act("Run the matrix", DEVICE="cuda", OLD_DRIVER=old_driver).stdout.split()
        return {"--require-gpu", "--cpu-if-old-driver"}.intersection(printed)

    assert flags(step["with"]["old-driver"]) == {"--require-gpu", "--cpu-if-old-driver"}
    assert flags(ACTION["inputs"]["old-driver"]["default"]) == {"--require-gpu"}
    assert act("Run the matrix", OLD_DRIVER="cpus").returncode == 2


def test_the_action_allows_untested_cells_only_when_asked(act):
    default = ACTION["inputs"]["allow-untested"]["default"]
    assert "--allow-untested" not in act("Run the matrix", ALLOW_UNTESTED=default).stdout
    assert "--allow-untested" in act("Run the matrix", ALLOW_UNTESTED="true").stdout
    assert act("Run the matrix", ALLOW_UNTESTED="yes please").returncode == 2


def test_the_action_runs_an_upgrade_in_place_of_a_matrix(act):
    ran = act("Run the matrix", MATRIX="", UPGRADE="deploy\nmy app\n", FROM="origin/main")
    assert ran.stdout == "upgrade --device= --out=. --from=origin/main -- deploy my app\n"
    assert act("Run the matrix", UPGRADE=".").returncode == 2
    assert act("Run the matrix", MATRIX="").returncode == 2


def test_a_job_that_can_write_installs_nothing():
    writing = [job for job in JOBS if job.get("permissions", {}).get("contents") == "write"]
    assert writing
    assert not [step for job in writing for step in job["steps"] if "pip " in step.get("run", "")]


def test_our_own_tests_leave_the_jobs_summary_alone(tmp_path):
    (tmp_path / "conftest.py").write_text((ROOT / "tests/conftest.py").read_text())
    test = """
    from vllm_compat.core.results import Results
    from vllm_compat.report import github

    def test_publishing():
        github.publish(Results())
    """
    (tmp_path / "test_one.py").write_text(textwrap.dedent(test))
    job = {"GITHUB_STEP_SUMMARY": str(tmp_path / "summary"), "PYTHONPATH": str(ROOT / "tests")}
    subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, env=os.environ | job, check=True)
    assert not (tmp_path / "summary").exists()


@pytest.mark.published
def test_the_jobs_own_commands_plan_run_and_merge_a_matrix(tmp_path):
    runner = {"RUNNER_TEMP": tmp_path, "GITHUB_ACTION_PATH": ROOT, "GITHUB_ACTIONS": "true"}
    runner |= {"GITHUB_OUTPUT": tmp_path / "output", "GITHUB_STEP_SUMMARY": tmp_path / "summary"}
    runner |= {"PATH": f"{tmp_path}/vllm-compat/bin:{os.environ['PATH']}", "PYTHONPATH": ""}
    runner |= {"MATRIX": "my $(matrix).toml"}

    def run(steps, name, **variables):
        (step,) = [step for step in steps if step.get("name") == name]
        assert step.get("env", {}).keys() <= {*variables, *runner}
        given = {
            **os.environ,
            **{key: str(value) for key, value in {**runner, **variables}.items()},
        }
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
        return subprocess.run(command, cwd=tmp_path, env=given, capture_output=True, text=True)

    (tmp_path / "app.py").write_text("import vllm\nvllm.SamplingParams(use_beam_search=True)")
    (tmp_path / runner["MATRIX"]).write_text('vllm = "0.5.3"\nclients = "app.py"')
    action, jobs = ACTION["runs"]["steps"], WORKFLOWS["matrix"]["jobs"]
    assert run(action, "Install vllm-compat", PYTHON=sys.executable).returncode == 0
    assert run(jobs["plan"]["steps"], "List one shard a release").returncode == 0
    (listed,) = json.loads((tmp_path / "output").read_text().removeprefix("shards="))
    inputs = {
        "RELEASES": "0.5.3\n>=0.8.5,<=0.8.5",
        "PYTHON": sys.executable,
        "DEVICE": "cpu",
        "OLD_DRIVER": "error",
        "ALLOW_UNTESTED": "false",
        "UPGRADE": "",
        "FROM": "",
        "SHARD": listed["shard"],
        "OUT": "shards/a",
    }
    assert run(action, "Run the matrix", **inputs).returncode == 1
    merged = run(jobs["merge"]["steps"], "Merge the shards")
    assert (merged.returncode, "::error file=app.py,line=2," in merged.stdout) == (1, True), (
        merged.stderr
    )
    assert "fits vLLM 0.5.3" in (tmp_path / "summary").read_text()
