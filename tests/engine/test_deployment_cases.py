"""Deployments that are easily misread, and rewrites that must keep their meaning."""

import json
import random
import shutil
import subprocess

import pytest
import yaml

from vllm_compat.runtime.index.source_packages import source_files

IMAGE = "vllm/vllm-openai:latest"
# By file, the status and the names of the errors, and then those of the warnings.
ANSWERS = {
    "doubled-entrypoint/compose.yaml": ("fail", ["entry point"], []),
    "dotenv/compose.yaml": ("pass", [], []),
    "extends/compose.yaml:3": ("pass", [], []),
    "extends/compose.yaml:7": ("fail", ["--num-scheduler-steps"], []),
    "router/compose.yaml": ("pass", [], []),
    "serving-runtime.yaml": ("fail", ["--num-scheduler-steps"], []),
    "braces.service": ("fail", ["--max-model-len"], []),
    "parser-alone.sh": ("pass", [], ["--tool-call-parser"]),
    "old-backend/compose.yaml": ("pass", [], ["--model", "VLLM_ATTENTION_BACKEND"]),
    "unknown-backend.sh": ("fail", ["--attention-backend"], []),
    "keys.sh": ("fail", ["--apikey", "--num-scheduler-steps"], []),
}


@pytest.fixture(scope="module")
def judge(compat, tmp_path_factory):
    def judge(files, *names, release="latest"):
        folder = tmp_path_factory.mktemp("files")
        for name, text in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(text.encode())
        run = compat(
            "deployment", *(names or files), "--check=serve", "--vllm", release, cwd=folder
        )
        return run, folder

    return judge


def test_the_cases_get_their_answers_and_pass_once_patched(compat, root, tmp_path):
    folder = shutil.copytree(root / "tests/deployment_cases", tmp_path / "cases")
    files = dict.fromkeys(name.partition(":")[0] for name in ANSWERS)
    arguments = "deployment", *files, "--check=serve", "--vllm=latest"
    run = compat(*arguments, cwd=folder)
    got = {
        cell["deployment"]: (
            cell["status"],
            *([f["name"] for f in run.findings(cell, severity=s)] for s in ("error", "warning")),
        )
        for cell in run.results["cells"]
    }
    assert got == ANSWERS
    run.assert_reproduces(run.findings(run.cell(deployment="unknown-backend.sh"))[0])
    for patch in (run.out / "patches").iterdir():
        subprocess.run(["patch", "-p0", "-i", patch], cwd=folder, check=True)
    after = compat(*arguments, cwd=folder)
    left = [finding["name"] for finding in after.results["findings"]]
    assert (after.status, left) == (0, ["--tool-call-parser"])
    assert "XFORMERS" not in (folder / "old-backend/compose.yaml").read_text()


def forms_of(words, name, value, comment):
    """Return one command, with a variable and a comment on its line, in each form of file."""
    line, listed = " ".join(words), json.dumps(words)
    container = {"image": IMAGE, "env": [{"name": name, "value": value}], "args": words}
    escaped = listed.replace("-up", "\\u002dup")
    return {
        "a.sh": f"{name}={value} vllm serve {line} # {comment}\n",
        "run.sh": f"docker run -e {name}={value} {IMAGE} {line} # {comment}\n",
        "Dockerfile": f"FROM {IMAGE}\nENV {name}={value}\nCMD {escaped}\n",
        "a.service": f"[Service]\nExecStart=/bin/env {name}={value} vllm serve {line}\n",
        "compose.yaml": f"services:\n  a: {{image: {IMAGE}, environment: [{name}={value}], "
        f"command: {listed}}} # {comment}\n",
        "pod.yaml": f"kind: Pod\nspec: {json.dumps({'containers': [container]})} # {comment}\n",
    }


@pytest.mark.parametrize("release", ["latest", pytest.param("0.8.5", marks=pytest.mark.thorough)])
def test_no_secret_reaches_any_output_but_the_patch(judge, release):
    rng, files, secrets = random.Random(0), {}, []

    def secret():
        secrets.append("".join(rng.choices("bcdfghjk0123456789", k=rng.randint(7, 12))))
        return rng.choice(["", "made-up-", "A."]) + secrets[-1]

    places = [
        ["--apikey", secret()],
        [f"--auth={secret()}"],
        ["--api-key", secret(), secret(), secret()],
        [f"--api-key={secret()}", secret()],
        ["--enforce-eager", secret()],
        ["--hf-token", secret()],
    ]
    for number, place in enumerate(places):
        forms = forms_of(["m", *place, "--swap-spaces"], "DB", secret(), secret())
        files |= {f"{number}/{name}": text for name, text in forms.items()}
    files["config.yaml"] = (
        f"model: m\nport: 1\nauth: {secret()} # {secret()}\napi-key: {secret()}\n"
    )
    run, _ = judge(files, release=release)
    written = [path for path in run.out.rglob("*") if path.is_file() and path.suffix != ".diff"]
    output = "".join([run.stdout, run.stderr, *(path.read_text("latin-1") for path in written)])
    assert [cell["status"] for cell in run.results["cells"]] == ["fail"] * len(files)
    assert sum("diff" in cell["details"] for cell in run.results["cells"]) > len(files) / 2
    assert [text for text in secrets if text in output] == []


def test_a_rewrite_keeps_the_model_its_names_its_keys_and_its_adapters(judge):
    rows = {
        "m --api-key a b c": 'm --api-key "$API_KEY" "$API_KEY_2" "$API_KEY_3"',
        "--served-model-name a b --model m": "m --served-model-name a b",
        "m --config c.yaml": "m --max-model-len 8",
        "m --enable-lora --lora-modules Mine": None,
        "m --enforce-eager false": None,
        "m --key-of-mine a": None,
    }
    script = "".join(f"vllm serve {row} --swap-space 1\n" for row in rows)
    config = "enable-prefix-caching: false\nmax-model-len: 8\n"
    run, _ = judge({"a.sh": script, "c.yaml": config}, "a.sh")
    details = [cell["details"] for cell in run.results["cells"]]
    verified = [
        one["serve"].removeprefix("vllm serve ") if one["verified"] else None for one in details
    ]
    assert verified == list(rows.values())
    # This release drops that `false`, and so the command does too.
    assert run.findings(run.results["cells"][2], name="--enable-prefix-caching", severity="warning")


@pytest.mark.thorough
def test_a_config_file_is_judged_as_it_stands(judge):
    flags = ["--config c.yaml", "--config c.txt"]
    files = {"a.sh": "".join(f"vllm serve m {flag}\n" for flag in flags)}
    run, _ = judge(files | dict.fromkeys(["c.yaml", "c.txt"], "max-model-len: 8\n"), "a.sh")
    assert [cell["status"] for cell in run.results["cells"]] == ["pass", "fail"]


def test_surroundings_that_stop_a_server(judge):
    run = f"docker run -v ./own:/own -v ./elsewhere:/other {IMAGE} m --chat-template"
    paths = ["/own/a.jinja", "/own/b.jinja", "/other/b.jinja"]
    service = {"kind": "Service", "metadata": {"name": "vllm"}, "spec": {"ports": [{"port": 80}]}}
    pod = {"kind": "Pod", "spec": {"containers": [{"image": IMAGE, "args": ["m"]}]}}
    files = {"a.sh": "".join(f"{run} {path}\n" for path in paths), "own/a.jinja": ""}
    ran, _ = judge(files | {"b.yaml": yaml.safe_dump_all([service, pod])}, "a.sh", "b.yaml")
    names = [
        [finding["name"] for finding in ran.findings(cell, severity="error")]
        for cell in ran.results["cells"]
    ]
    assert names == [[], ["--chat-template"], [], ["VLLM_PORT"]]


def test_what_is_not_understood_keeps_a_run_from_passing(judge):
    run, _ = judge({"a.sh": "vllm serve m\nssh host <<END\nvllm serve m --port 1\nEND\n"})
    read, unread = run.results["cells"]
    assert (read["details"]["arguments"], unread["status"], run.status) == (["m"], "untested", 3)


@pytest.mark.thorough
def test_every_example_of_the_release_is_found_and_judged(judge, newest):
    files = source_files(newest, r"^[^/]+/examples/.*\.(sh|ya?ml)$")
    starts = (
        r'vllm serve "',
        "vllm serve $",
        '"vllm", "serve"',
        "vllm serve meta",
        "exec vllm serve",
    )
    commands = {
        name: [ln for ln in text.splitlines() if not ln.lstrip().startswith("#")]
        for name, text in files.items()
    }
    wanted = {
        name.replace("/", "-"): files[name]
        for name, lines in commands.items()
        if any(s in ln for s in starts for ln in lines)
    }
    run, _ = judge(wanted)
    print(run.stdout)
    assert len(wanted) >= 10
    assert {cell["deployment"].partition(":")[0] for cell in run.results["cells"]} == set(wanted)
    assert {cell["status"] for cell in run.results["cells"]} <= {"pass", "fail"}
