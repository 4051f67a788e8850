"""Released clients against released vLLM. Both come from the package index."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_compat.checks.signature.check import Checker
from vllm_compat.core.settings import Settings
from vllm_compat.inputs.clients import Client, find_client
from vllm_compat.inputs.trees import LocalTree, release_tree

pytestmark = pytest.mark.published

ROWS = json.loads(Path(__file__).with_name("signatures.json").read_bytes())
LARGE = ("xinference", "ray", "unsloth", "verl", "ms-swift==3.1", "llamafactory==0.7")
SITES = [
    pytest.param(row, marks=[pytest.mark.thorough] * row["client"].startswith(LARGE))
    for row in ROWS
]


@pytest.mark.parametrize("row", SITES, ids=lambda row: f"{row['client']} {row['name']}")
def test_known_site(row, tmp_path):
    client, checker = find_client(row["client"], tmp_path), Checker(Settings())
    first, last = row["lines"]

    def is_reported(version):
        return any(
            (f.severity, f.file, f.name) == ("error", row["file"], row["name"])
            and first <= f.line <= last
            for f in checker.judge(client, version, release_tree(version)).findings
        )

    assert list(filter(is_reported, row["broken_on"] + row["fine_on"])) == row["broken_on"]


def test_an_engine_that_lost_a_parameter(tmp_path):
    published, checker = find_client("llamafactory==0.9.0", tmp_path), Checker(Settings())
    assert checker.judge(published, "0.5.4", release_tree("0.5.4")).status == "pass"

    files = {name: published.tree.read(name) for name in published.tree.names}
    engine = "llamafactory/chat/vllm_engine.py"
    before, chat, after = files[engine].partition(b"async def chat(")
    video = next(line for line in after.splitlines(True) if line.strip().startswith(b"video:"))
    files[engine] = before + chat + after.replace(video, b"", 1)
    altered = Client("altered", LocalTree(files), None)
    [finding] = checker.judge(altered, "0.5.4", release_tree("0.5.4")).findings
    assert (finding.code, finding.layer, finding.name) == ("signature.override", "client", "chat")
    assert (finding.file, finding.line) == ("llamafactory/chat/chat_model.py", 91)
    assert finding.error == (
        "TypeError: VllmEngine.chat() takes from 2 to 5 positional arguments but 6 were given"
    )


def test_releases_judged_in_parallel_get_the_verdicts_that_they_get_alone(tmp_path):
    (tmp_path / "client.py").write_text("import vllm\nvllm.SamplingParams(use_beam_search=True)\n")
    command = [sys.executable, "-m", "vllm_compat", "api", "client.py", "--fresh", "--out", "out"]
    ran = subprocess.run([*command, "--vllm", ">=0.5.2,<=0.6.4"], cwd=tmp_path, capture_output=True)
    assert ran.returncode == 1, ran.stderr
    cells = json.loads((tmp_path / "out/results.json").read_bytes())["cells"]
    client = find_client("client.py", tmp_path)
    assert {cell["status"] for cell in cells} == {"pass", "fail"}
    for cell in cells:
        alone = Checker(Settings()).judge(client, cell["vllm"], release_tree(cell["vllm"]))
        assert (cell["status"], cell["findings"]) == (alone.status, [f.id for f in alone.findings])
