"""A deployment's flags are judged by each release's own parser."""

import json
import shutil
import subprocess
import sys

import pytest
import yaml

REFUSED = {"--num-scheduler-steps": 11, "--limit-mm-per-prompt": 12, "--task": 14}
# Each with the first of these releases that takes it, and the first that no longer does.
RELEASES = ["0.8.5", "0.11.0", "0.35.0", "latest", None]
ROWS = {
    "--enable-reasoning --reasoning-parser deepseek_r1": ("0.8.5", "0.11.0"),
    "--device cuda": ("0.8.5", "0.11.0"),
    "--num-scheduler-steps 8": ("0.8.5", "0.11.0"),
    "--limit-mm-per-prompt image=2": ("0.8.5", "0.11.0"),
    """--limit-mm-per-prompt '{"image": 2}'""": ("0.8.5", None),
    "--task generate": ("0.8.5", "0.35.0"),
    "--runner pooling": ("0.11.0", None),
    "--enable-auto-tool-choice": (None, None),
    "--max_model_len=4096": ("0.8.5", None),
    "--max-model-len 32k": ("0.8.5", None),
    "--config-format mistral": ("0.8.5", None),  # A stand-in model could not load so.
}
VARIABLES = {"VLLM_USE_V1=1": "0.35.0", "VLLM_ATTENTION_BACKEND=FLASH_ATTN": "0.35.0"}
VARIABLES |= {"VLLM_LOGGING_LEVEL=INFO": None, "VLLM_MY_OWN=1": None}
SUCCESSORS = {
    "--guided-decoding-backend xgrammar": """--structured-outputs-config '{"backend": "xgrammar"}'""",
    "--cuda-graph-sizes 1 2": "--cudagraph-capture-sizes 1 2",
    """--speculative-model a --speculative-config '{"num_speculative_tokens": 5}'""": (
        """--speculative-config '{"num_speculative_tokens": 5, "model": "a"}'"""
    ),
    "--dtype bflaot16": "--dtype bfloat16",
    "--max-modle-len 8": "--max-model-len 8",
    "--enable-auto-tool-choice --tool-call-parser hermess": (
        "--enable-auto-tool-choice --tool-call-parser hermes"
    ),
    "--num-scheduler-steps 8 --port $PORT": '--port "$PORT"',
}


@pytest.fixture(scope="module")
def folder(root, tmp_path_factory):
    return shutil.copytree(root / "tests/deployments", tmp_path_factory.mktemp("files") / "own")


@pytest.fixture(scope="module")
def moved(compat, folder):
    return compat("deployment", "serve.sh", cwd=folder)


@pytest.fixture(scope="module")
def lines(compat, tmp_path_factory):
    """Judge a script with a server on each line. Gives each line's cell and findings."""

    def judge(commands, release):
        (cwd := tmp_path_factory.mktemp("script")).joinpath("a.sh").write_text("\n".join(commands))
        run = compat("deployment", "a.sh", "--check=serve", "--vllm", release, cwd=cwd)
        return [(cell, run.findings(cell)) for cell in run.results["cells"]]

    return judge


def test_every_refused_flag_is_reported_at_its_line(moved, newest):
    assert moved.cell(check="serve", vllm="0.8.5")["status"] == "pass"
    errors = moved.findings(moved.cell(check="serve", vllm=newest), severity="error")
    assert {finding["name"]: finding["line"] for finding in errors} == REFUSED


@pytest.mark.parametrize(
    "release",
    ["latest", *(pytest.param(v, marks=pytest.mark.thorough) for v in RELEASES[:3])],
)
def test_flags_and_variables_are_judged_by_the_release(lines, release):
    at = RELEASES.index
    commands = [f"vllm serve m {row}" for row in ROWS] + [f"{v} vllm serve m" for v in VARIABLES]
    judged = lines(commands, release)
    for (row, (first, gone)), (cell, findings) in zip(ROWS.items(), judged, strict=False):
        assert (cell["status"] == "pass") == (at(first) <= at(release) < at(gone)), row
        if cell["status"] == "pass":
            assert all("deprecated" in finding["message"].lower() for finding in findings), row
        else:
            assert [finding["name"] for finding in findings] == [row.split()[0]]
    for (setting, gone), (cell, findings) in zip(
        VARIABLES.items(), judged[len(ROWS) :], strict=True
    ):
        names = [setting.partition("=")[0]] * (at(release) >= at(gone))
        assert (cell["status"], [finding["name"] for finding in findings]) == ("pass", names)


def test_successors_come_from_the_releases(lines):
    judged = lines([f"vllm serve m {row}" for row in SUCCESSORS], "latest")
    for wanted, (cell, _) in zip(SUCCESSORS.values(), judged, strict=True):
        details = cell["details"]
        assert (details["serve"], details["verified"]) == (f"vllm serve m {wanted}", True)
        assert details["diff"].endswith(f"+vllm serve m {wanted}\n") or "$PORT" in wanted


@pytest.fixture(scope="module")
def older(lines):
    on_cards = [f"CUDA_VISIBLE_DEVICES={cards} vllm serve m -tp 2" for cards in ("0", "0,1")]
    elsewhere = ["vllm serve m --chat-template /absent/chat.jinja", "vllm serve m --port $PORT"]
    return lines(["vllm serve m --speculative-config.model a", *on_cards, *elsewhere], "0.8.5")


def test_a_file_that_is_not_here_is_forgiven_and_an_unknown_value_is_a_gap(older):
    (absent, findings), (unknown, _) = older[3:]
    assert (absent["status"], findings, absent["not_covered"]) == ("pass", [], [])
    assert (unknown["status"], [gap["name"] for gap in unknown["not_covered"]]) == (
        "pass",
        ["values"],
    )


def test_a_release_without_dotted_flags_gets_json(older):
    cell, _ = older[0]
    assert cell["details"]["serve"] == """vllm serve m --speculative-config '{"model": "a"}'"""


def test_more_ranks_than_cards_is_a_warning(older):
    (_, (few,)), (_, enough) = older[1:3]
    assert (few["severity"], few["name"], enough) == ("warning", "-tp", [])


@pytest.mark.parametrize("release", ["latest", pytest.param("0.8.5", marks=pytest.mark.thorough)])
def test_adapters_need_lora_to_be_enabled(lines, release):
    endings = ["a=/a", 'a=/a "$@"', "$ADAPTERS", "a=/a --enable_lora", '""']
    judged = lines([f"vllm serve m --lora-modules {ending}" for ending in endings], release)
    severities = [[finding["severity"] for finding in findings] for _, findings in judged]
    assert severities == [["error"], ["warning"], ["warning"], [], []]
    cell, _ = judged[0]
    assert cell["details"]["diff"].endswith("--lora-modules a=/a --enable-lora\n")


def test_the_command_is_rewritten(moved, newest):
    details = moved.cell(check="serve", vllm=newest)["details"]
    assert details["verified"]
    assert details["serve"].endswith("""'{"image": 2}' --api-key "$API_KEY" --runner generate""")
    assert details["defaults"]
    assert "--max-model-len" not in details["defaults"]


def test_the_reproduction_fails_and_the_fix_runs(moved, newest):
    (finding,) = moved.findings(moved.cell(check="serve", vllm=newest), name="--task")
    moved.assert_reproduces(finding)
    moved.assert_fix_works(finding)


@pytest.mark.thorough
def test_every_form_passes_once_its_patch_is_applied(compat, folder, tmp_path):
    own = shutil.copytree(folder, tmp_path / "own")
    arguments = ["deployment", *sorted(path.name for path in own.iterdir()), "--vllm=latest"]
    before = compat(*arguments, "--check=serve", cwd=own)
    for cell in before.results["cells"]:
        assert {f["name"] for f in before.findings(cell, severity="error")} == REFUSED.keys()
        patch = before.out / cell["details"]["patch"]
        subprocess.run(["git", "apply", "--unidiff-zero", "-p0", patch], cwd=own, check=True)
    assert compat(*arguments, "--check=serve", cwd=own).status == 0


def test_a_model_that_is_not_at_hand_is_untested(moved, newest):
    assert moved.cell(check="load", vllm=newest)["status"] == "untested"


def test_a_stand_in_is_loaded_with_the_commands_options(compat, checkpoint, tmp_path):
    (tmp_path / "a.sh").write_text(
        "vllm serve /in/a/container\nvllm serve /it --max-model-len 99999\n"
        # On a GPU this release switches chunked prefill on, and so takes it.
        "vllm serve /it --max-model-len 64 --max-num-batched-tokens 32"
    )
    arguments = ["--model", checkpoint(), "--vllm=0.8.5", "--check=load"]
    run = compat("deployment", "a.sh", *arguments, cwd=tmp_path)
    assert [cell["status"] for cell in run.results["cells"]] == ["pass", "fail", "untested"]
    (refusal,) = run.findings(run.results["cells"][1])
    assert (refusal["line"], "99999" in refusal["message"], run.status) == (2, True, 1)
    run.assert_reproduces(refusal)
    assert (refusal["fix"]["left_out"], refusal["fix"]["verified"]) == (["max_model_len"], True)


@pytest.mark.thorough
def test_mounted_adapters_are_loaded_with_the_commands_rank(compat, samples, tmp_path):
    run = f"docker run -v {samples('adapters')}:/m vllm/vllm-openai:v0.8.5 --model /m/base"
    serving = f"{run} --enable-lora --lora-modules a=/m/rank-64"
    (tmp_path / "a.sh").write_text(f"{serving} b=/absent\n{serving} --max-lora-rank 64")
    ran = compat("deployment", "a.sh", "--vllm=0.8.5", "--check=load", cwd=tmp_path)
    cells = [cell for cell in ran.results["cells"] if "with adapter" in cell["id"]]
    assert [cell["status"] for cell in cells] == ["fail", "untested", "pass"]


@pytest.mark.thorough
def test_a_selected_card_is_rehearsed_or_said_to_be_unknown(compat, checkpoint, tmp_path):
    container = {"command": ["vllm", "serve", "/m", "--dtype=bfloat16"]}
    pods = [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "spec": {"nodeSelector": {"nvidia.com/gpu.product": card}, "containers": [container]},
        }
        for card in ("Tesla-T4", "NVIDIA-Owl")
    ]
    (tmp_path / "pods.yaml").write_text("---\n".join(map(yaml.safe_dump, pods)))
    arguments = ["--model", checkpoint(), "--vllm=0.8.5", "--check=load"]
    run = compat("deployment", "pods.yaml", *arguments, cwd=tmp_path)
    known, unknown = run.results["cells"]
    assert [finding["code"] for finding in run.findings(known)] == ["gpu.refused"]
    assert "The card NVIDIA-Owl is not known" in str(unknown["not_covered"])
    assert unknown["for_gpu"] is None


def test_findings_reach_sarif_at_their_lines(moved):
    (run,) = json.loads((moved.out / "results.sarif").read_text())["runs"]
    places = [own["locations"][0]["physicalLocation"] for own in run["results"]]
    assert {own["artifactLocation"]["uri"] for own in places} == {"serve.sh"}
    assert {own["region"]["startLine"] for own in places} == {4, *REFUSED.values()}


def test_a_matrix_takes_deployments_and_annotates_them(compat, folder):
    (matrix := folder.parent / "m.toml").write_text(
        'deployments = "own/serve.sh"\nchecks = "serve"\nvllm = "latest"'
    )
    run = compat("run", matrix.name, cwd=matrix.parent, env={"GITHUB_ACTIONS": "true"}, fresh=False)
    assert (run.status, "::error file=own/serve.sh,line=14," in run.stdout) == (1, True)


def test_the_hook_judges_servers_and_passes_over_other_files(root, folder, tmp_path):
    (hook,) = yaml.safe_load((root / ".pre-commit-hooks.yaml").read_text())
    command = [sys.executable, "-m", "vllm_compat", *hook["entry"].split()[1:], "other.yaml"]
    (tmp_path / "other.yaml").write_text("name: [not closed")
    statuses = [
        subprocess.run([*command, *more], cwd=tmp_path).returncode
        for more in ([], [folder / "serve.sh"])
    ]
    assert statuses == [0, 1]


def test_a_pasted_command_is_judged(tmp_path):
    command = [sys.executable, "-m", "vllm_compat", "deployment", "-", "--vllm=0.8.5"]
    pasted = "$ vllm serve /m \\\r\n  --runner pooling\r\n"
    ran = subprocess.run(command, cwd=tmp_path, input=pasted, capture_output=True, text=True)
    assert (ran.returncode, "There is no --runner yet" in ran.stdout) == (1, True), ran.stderr


def test_no_key_reaches_a_report(moved):
    texts = [
        path.read_text("latin-1")
        for path in moved.out.rglob("*.*")
        if path.suffix != ".diff" and path.is_file()
    ]
    assert "hunter2" not in "".join([*texts, moved.stdout, moved.stderr])
