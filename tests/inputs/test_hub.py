"""The real hub client, against a hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys

import pytest

import loopback

CONFIG = json.dumps({"architectures": ["LlamaForCausalLM"]}).encode()
FILES = {"config.json": CONFIG, "tokenizer_config.json": b"{}"}
COMMIT = "c" * 40
TOKEN = "hf_" + "s3cret" * 6
# Plans a model, which fetches its small files, with waits that suit a test.
PLAN = """
import sys
from vllm_compat.cli import main
from vllm_compat.runtime.index import http
http.RETRY_DELAYS = (0, 0)
sys.exit(main(["run", "--model", sys.argv[1], "--list-shards"]))
"""


class Handler(loopback.Handler):
    def serve(self):
        name = self.path.rpartition("/")[2]
        if "/org/gated" in self.path:
            self.answer(401, b"{}", {"X-Error-Code": "GatedRepo"})
        elif "/org/model" not in self.path:
            self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in self.path:
            files = [{"type": "file", "path": n, "size": len(FILES[n]), "oid": "1"} for n in FILES]
            self.answer(200, json.dumps(files).encode())
        elif self.path.startswith("/api/"):
            info = {"id": "org/model", "sha": COMMIT, "siblings": [{"rfilename": n} for n in FILES]}
            self.answer(200, json.dumps(info).encode())
        else:
            tag = hashlib.sha1(FILES[name]).hexdigest()
            self.answer(200, FILES[name], {"ETag": tag, "X-Repo-Commit": COMMIT})


@pytest.fixture
def fetch(index, tmp_path):
    hub = loopback.Server(Handler)
    variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    variables |= {
        "HF_ENDPOINT": hub.address,
        "HF_HOME": str(tmp_path / "hf"),
        "HF_TOKEN": TOKEN,
    }

    def run(name="org/model", failures=()):
        hub.failures = list(failures)
        ran = subprocess.run(
            [sys.executable, "-c", PLAN, name], env=variables, capture_output=True, text=True
        )
        assert "Traceback" not in ran.stderr
        assert TOKEN not in ran.stderr
        return ran.returncode, ran.stderr

    with hub.running():
        yield run


@pytest.mark.parametrize("failure", [429, 503, "cut", "slow"])
def test_a_lasting_fault_is_our_trouble_a_passing_one_is_retried_and_a_warm_cache_needs_no_hub(
    fetch, failure
):
    status, said = fetch(failures=[failure] * 50)
    assert (status, "from the hub" in said) == (3, True)
    assert fetch(failures=[failure] * 2)[0] == 0
    assert fetch(failures=[failure] * 50)[0] == 0


def test_a_part_of_a_model_is_not_taken_for_the_whole(fetch, tmp_path):
    # As another program leaves it, having read only the config.
    cached = tmp_path / "hf/hub/models--org--model"
    for name, content in {
        "refs/main": COMMIT.encode(),
        f"snapshots/{COMMIT}/config.json": CONFIG,
    }.items():
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_bytes(content)
    status, said = fetch(failures=[503] * 50)
    assert (status, "only a part" in said) == (3, True)
    assert fetch()[0] == 0


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("org/gated", "hf auth login"),
        ("org/absent", "neither a folder nor a model"),
        (f"https://me:{TOKEN}@host/a", "exist"),
    ],
)
def test_a_model_that_cannot_be_had_says_why(fetch, name, words):
    status, said = fetch(name)
    assert (status, words in said) == (2, True), said
