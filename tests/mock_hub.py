"""A model hub on loopback, for the real hub client."""

import hashlib
import json
import os
import subprocess
import sys
from urllib.parse import unquote, urlsplit

import pytest

import loopback

TOKEN = "hf_" + "s3cret" * 6
# Goes before a test's code, and shortens the waits between retries.
PRELUDE = """
import json, sys
from pathlib import Path
from vllm_compat.inputs.model_lookup import find_model
from vllm_compat.inputs.weights import Weights
from vllm_compat.runtime.index import http
http.RETRY_DELAYS = (0, 0)
"""


class Hub(loopback.Server):
    def __init__(self, home):
        super().__init__(Handler)
        self.home = home  # The user's HF_HOME.
        self.commits, self.refs = {}, {}
        self.has_ranges, self.downloads, self.range_bytes = True, [], 0
        self.variables = {"HF_ENDPOINT": self.address, "HF_HOME": str(home), "HF_TOKEN": TOKEN}
        self.variables |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}

    def publish(self, files, ref="main", repository="org/model"):
        """Make a commit of these files, which are bytes or JSON values, and return its id."""
        files = {n: d if isinstance(d, bytes) else json.dumps(d).encode() for n, d in files.items()}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        self.refs[repository, ref] = self.refs[repository, commit] = commit
        return commit

    def python(self, code, *arguments, **variables):
        """Run code in a new process, since the hub's client reads its settings only once."""
        command = [sys.executable, "-c", PRELUDE + code, *map(str, arguments)]
        variables = {**os.environ, **self.variables, **variables}
        ran = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert TOKEN not in ran.stderr
        return ran

    def value(self, expression, **variables):
        ran = self.python(f"print(json.dumps({expression}, default=str))", **variables)
        assert ran.returncode == 0, ran.stderr
        return json.loads(ran.stdout)

    def users_files(self):
        """Return all that is in the user's cache: each file's content and time of change."""
        paths = (path for path in self.home.rglob("*") if path.is_file())
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


class Handler(loopback.Handler):
    def serve(self):
        hub, path = self.server, urlsplit(self.path).path.removeprefix("/api/models")
        owner, name, action, ref, *file = [*map(unquote, path.split("/")[1:]), "", "", "", ""][:9]
        repository = f"{owner}/{name}"
        commit = hub.refs.get((repository, ref or "main"))
        if name == "gated":
            self.answer(401, b"{}", {"X-Error-Code": "GatedRepo"})
        elif commit is None:
            is_known = any(known == repository for known, _ in hub.refs)
            code = "RevisionNotFound" if is_known else "RepoNotFound"
            self.answer(404, b"{}", {"X-Error-Code": code})
        elif action == "resolve":
            self.send_file("/".join(filter(None, file)), commit)
        elif action == "tree":
            files = hub.commits[commit].items()
            tree = [{"type": "file", "path": n, "size": len(d), "oid": "1"} for n, d in files]
            self.answer(200, json.dumps(tree).encode())
        else:
            names = [{"rfilename": name} for name in hub.commits[commit]]
            info = {"id": repository, "sha": commit, "siblings": names}
            self.answer(200, json.dumps(info).encode())

    def send_file(self, name, commit):
        hub, data = self.server, self.server.commits[commit].get(name)
        if data is None:
            self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        elif hub.has_ranges and "Range" in self.headers:
            start, end = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            hub.range_bytes += end + 1 - start
            self.answer(206, data[start : end + 1])
        else:
            hub.downloads += [name] * (self.command == "GET")
            self.answer(
                200, data, {"ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": commit}
            )


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    """The only hub, for a user whose Hugging Face cache is empty."""
    hub = Hub(tmp_path / "hf")
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGINGFACE_", "TRANSFORMERS_", "SENTENCE_TRANSFORMERS_")):
            monkeypatch.delenv(name)
    for name, value in hub.variables.items():
        monkeypatch.setenv(name, value)
    with hub.running():
        yield hub
