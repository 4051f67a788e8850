"""The newest release's source package, unpacked, in place of its wheel."""

import json
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from vllm_compat.cli import main
from vllm_compat.runtime.environments import building, storage
from vllm_compat.runtime.environments.environment import Request
from vllm_compat.runtime.index import http
from vllm_compat.runtime.index.selection import select
from vllm_compat.runtime.index.source_packages import source_package

RELEASE = "0.36.0"
MODEL = "arch:Qwen3ForCausalLM"
# By file, a sound text and a faulty one. Nothing raises, and attention computes something else.
FAULTS = {
    "qwen3.py": ("self.head_dim**-0.5", "self.head_dim**0.5"),
    # This release serves the known-good Llama through transformers' own code.
    "transformers/base.py": (" scale=scale,", " scale=1 / scale,"),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    parent = tmp_path_factory.mktemp("source")

    def unpack(response):
        with tarfile.open(fileobj=response.raw, mode="r|gz") as archive:
            archive.extractall(parent, filter="data")
        return parent / f"vllm-{RELEASE}"

    yield (folder := http.fetch(source_package(RELEASE).url, unpack))
    storage.remove(building.folder_for(Request(select("vllm", [str(folder)])[0]), "cpu"))


@pytest.fixture
def damage(source):
    kept = {}

    def edit(name):
        file = source / "vllm/model_executor/models" / name
        kept[file] = file.read_text()
        assert FAULTS[name][0] in kept[file]
        file.write_text(kept[file].replace(*FAULTS[name]))

    yield edit
    for file, text in kept.items():
        file.write_text(text)


def run(out, *arguments):
    status = main(["run", *map(str, arguments), "--device", "cpu", "--out", str(out)])
    return status, json.loads((out / "results.json").read_text())


def test_a_fault_edited_into_a_model_is_found_by_the_next_run(source, damage, tmp_path):
    asked = ("--model", MODEL, "--check", "load", "--vllm", source)
    status, results = run(tmp_path, *asked)
    (cell,) = results["cells"]
    assert (status, cell["status"]) == (0, "pass")
    assert "compiled-code" in [gap["name"] for gap in cell["not_covered"]]
    before = storage.folders()
    damage("qwen3.py")
    status, results = run(tmp_path, *asked)
    assert (status, [f["code"] for f in results["findings"]]) == (1, ["load.wrong-result"])
    assert storage.folders() == before


@pytest.mark.thorough
def test_it_gets_the_verdicts_of_its_wheel(source, tmp_path):
    _, results = run(tmp_path, "quickstart", "--vllm", RELEASE, "--vllm", source)
    by_build = {}
    for cell in results["cells"]:
        seen = cell["name"], cell["check"], cell["status"], cell["covered"], len(cell["findings"])
        by_build.setdefault(cell["vllm"], []).append(seen)
    wheel, folder = by_build.values()
    assert len(wheel) == 6
    assert sorted(folder) == sorted(wheel)


@pytest.mark.thorough
def test_a_fault_in_the_known_good_model_fails_unless_the_kernels_changed(source, damage, tmp_path):
    asked = ("--model", "arch:LlamaForCausalLM", "--check", "load", "--vllm", source)
    damage("transformers/base.py")
    assert run(tmp_path, *asked)[0] == 1
    calls = source / "vllm/_custom_ops.py"
    text = calls.read_text()
    try:
        calls.write_text(f"{text}\ndef new_kernel(): ...\n")
        status, results = run(tmp_path, *asked)
    finally:
        calls.write_text(text)
    assert status == 3
    assert "self-test" in results["cells"][0]["reason"]


@pytest.mark.thorough
def test_the_documented_script_finds_the_commit_among_eight(source, damage):
    def git(*words):
        who = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
        path = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
        command = ["git", *who, *map(str, words)]
        return subprocess.check_output(command, cwd=source, env=os.environ | path, text=True)

    page = (Path(__file__).parents[2] / "docs/builds.md").read_text()
    (source.parent / "check.sh").write_text(re.search(r"(?s)```bash\n(.*?)```", page)[1])
    git("init")
    git("add", "vllm")
    git("commit", "-qm", "start")
    for number in range(1, 9):
        (source / "vllm/counter.py").write_text(f"COUNT = {number}\n")
        if number == 3:
            damage("qwen3.py")
        git("add", "vllm")
        git("commit", "-qm", f"change {number}")
    git("bisect", "start", "HEAD", "HEAD~8")
    git("bisect", "run", "sh", "../check.sh", MODEL)
    assert git("log", "-1", "--format=%s", "refs/bisect/bad") == "change 3\n"
