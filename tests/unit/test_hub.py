"""The real hub client, against a hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

CONFIG = json.dumps({"architectures": ["LlamaForCausalLM"]}).encode()
COMMIT = "c" * 40
TOKEN = "hf_" + "s3cret" * 6
# Plans a model, which fetches its small files, with waits that suit a test.
PLAN = """
import sys
from vllm_compat.cli import main
from vllm_compat.index import http
http.RETRY_DELAYS = (0, 0)
sys.exit(main(["run", "--model", sys.argv[1], "--list-shards"]))
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        failures = self.server.failures
        failure = failures.pop(0) if failures else None
        files = {"type": "file", "path": "config.json", "size": len(CONFIG), "oid": "1"}
        if failure == "cut":
            self.answer(200, b"{", **{"Content-Length": 99})
        elif failure == "silent":
            time.sleep(0.1)  # The connection then closes without an answer.
        elif failure:
            self.answer(failure, b"{}")
        elif "/org/gated" in self.path:
            self.answer(401, b"{}", **{"X-Error-Code": "GatedRepo"})
        elif "/org/model" not in self.path:
            self.answer(404, b"{}", **{"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in self.path:
            self.answer(200, json.dumps([files]).encode())
        elif self.path.startswith("/api/"):
            info = {"id": "org/model", "sha": COMMIT, "siblings": [{"rfilename": "config.json"}]}
            self.answer(200, json.dumps(info).encode())
        else:
            self.answer(
                200, CONFIG, ETag=hashlib.sha1(CONFIG).hexdigest(), **{"X-Repo-Commit": COMMIT}
            )

    do_HEAD = do_GET

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def fetch(index, tmp_path):
    hub = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    variables |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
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

    yield run
    hub.shutdown()
    hub.server_close()


@pytest.mark.parametrize("failure", [429, 503, "cut", "silent"])
def test_a_lasting_fault_is_our_trouble_a_passing_one_is_retried_and_a_warm_cache_needs_no_hub(
    fetch, failure
):
    status, said = fetch(failures=[failure] * 50)
    assert (status, "from the hub" in said) == (3, True)
    assert fetch(failures=[failure] * 2)[0] == 0
    assert fetch(failures=[failure] * 50)[0] == 0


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
