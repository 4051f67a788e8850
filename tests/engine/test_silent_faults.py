"""The verdicts on silent faults, and their fixes, are held against a real engine with real weights."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import silent_faults

from vllm_compat.checks.model.miniature.reference import cutoff_for, release_for
from vllm_compat.runtime.environments.environment import inspect_interpreter
from vllm_compat.runtime.environments.overlay import build_overlay
from vllm_compat_worker.comparing import direction, largest_gap

pytestmark = pytest.mark.thorough
SHOW_IN_ONE_ANSWER = "tokens.differ", "pooling.wrong-result", "load.crash"
FIELD = ["embedder-sound", "embedder-default-prompt", "embedder-dense", "embedder-saved-again"]
FURTHER = [
    *("chat-sound", "truncation-left-in", "normalizer-dropped", "dropout-left-in"),
    *("bos-only-in-settings", "pooling-folder-lost", "max-pooling", "two-poolings"),
    *("prompt-not-pooled", "normalized-before-dense", "regression-with-sigmoid", "reranker-sound"),
]
SAMPLES = {
    "0.8.5": ["tokenizer-other-class", *FIELD, "reranker-saved-again", "embedder-shortened"],
    "0.22.0": ["tokenizer-other-class"],
    "0.36.0": ["tokenizer-other-class", *FIELD, *FURTHER],
}


def real_answers(python, side, cases, path):
    script = Path(__file__).parent / "samples/real_answers.py"
    variables = {**os.environ, "PYTHONPATH": str(path), "OMP_NUM_THREADS": "1"}
    command = [python, "-B", script, side, json.dumps(cases)]
    ran = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    return json.loads(ran.stdout.splitlines()[-1])


def agree(served, meant):
    if isinstance(served, str) or isinstance(meant, str):  # An error.
        return False
    is_vector = len(meant) > 1 and isinstance(meant[0], float)
    return largest_gap(*map(direction if is_vector else list, (served, meant))) < 0.01


@pytest.mark.parametrize("release", SAMPLES)
def test_there_is_a_finding_just_where_the_real_answer_is_wrong(compat, root, tmp_path, release):
    folders = {name: silent_faults.write(tmp_path, name, True) for name in SAMPLES[release]}
    checks = "--check", "load", "--check", "pooling"
    run = compat("run", *(f"--model={f}" for f in folders.values()), "--vllm", release, *checks)
    saved = {name: [str(folder), {}, {}] for name, folder in folders.items()}
    found, fixed = {}, {}
    for name, folder in folders.items():
        cell = [cell for cell in run.results["cells"] if cell["model"] == str(folder)][-1]
        assert cell["status"] in ("pass", "fail"), cell["reason"]
        found[name] = [f for f in run.findings(cell) if f["code"] in SHOW_IN_ONE_ANSWER]
        found[name] = [f for f in found[name] if f["name"] != "max_seq_length"]
        if found[name] and (fix := found[name][0]["fix"])["verified"]:
            fixed[f"{name}, fixed"] = applied(run, found[name][0], fix, folder)
    python, library = run.python(release), release_for("sentence-transformers", None)
    environment = inspect_interpreter(python)
    wanted = [f"sentence-transformers=={library.version}"]
    overlay = build_overlay(environment, wanted, cutoff_for(environment, library), is_large=True)
    served = real_answers(python, "vllm", saved | fixed, root / "compat")
    meant = real_answers(python, "library", saved, overlay.folder)
    if (
        "pooling-folder-lost" in meant
    ):  # The library refuses the copy, and its author had the whole.
        meant["pooling-folder-lost"] = meant["embedder-sound"]
    is_wrong = {name: not agree(served[name], meant[name]) for name in folders}
    assert {name: bool(findings) for name, findings in found.items()} == is_wrong
    assert [n for n in fixed if not agree(served[n], meant[n.removesuffix(", fixed")])] == []
    assert fixed


def applied(run, finding, fix, folder):
    """Return the folder, options and request fields that a user has after following the fix."""
    run.assert_fix_works(finding)
    copy = (run.out / fix["script"]).with_name("repaired")
    options = {"hf_overrides": {"is_matryoshka": True}} if "is_matryoshka" in fix["serve"] else {}
    if fix["summary"].startswith("Set ") and " in config.json." in fix["summary"]:
        keys = fix["summary"].removeprefix("Set ").partition(" in config.json.")[0]
        copy = silent_faults.write(run.out, folder.name, True)
        silent_faults.edit(copy / "config.json", **json.loads(f"{{{keys}}}"))
    return [str(copy if copy.exists() else folder), options, fix.get("request", {})]
