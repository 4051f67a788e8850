import json
import os
import subprocess
import sys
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
        "DEVICE": "cpu",
        "SHARD": listed["shard"],
        "OUT": "shards/a",
    }
    assert run(action, "Run the matrix", **inputs).returncode == 1
    merged = run(jobs["merge"]["steps"], "Merge the shards")
    assert (merged.returncode, "::error file=app.py,line=2," in merged.stdout) == (1, True), (
        merged.stderr
    )
    assert "fits vLLM 0.5.3" in (tmp_path / "summary").read_text()
