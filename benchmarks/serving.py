"""trl's templates, and a real `vllm serve` on loopback against which to hold verdicts."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

import requests
from packaging.version import Version

import vllm_compat
from vllm_compat.runtime.index import projects
from vllm_compat.runtime.index.wheels import RangeFile
from vllm_compat.runtime.workers import SINGLE_THREADED
from vllm_compat_worker.protocol import SETTINGS

STARTUP_SECONDS = 600
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
SIZES |= {"max_position_embeddings": 32768}
FLAGS = "--load-format dummy --dtype float32 --enforce-eager"
SEARCH_PATH = [str(Path(vllm_compat.__file__).parents[1]), str(Path(__file__).parent)]


def unpack_templates(folder: Path) -> list[str]:
    (wheel,) = projects.releases("trl")[Version("1.20.0")].wheels
    remote = RangeFile(wheel.url, wheel.size)
    remote.span(0, wheel.size or 0)
    archive = zipfile.ZipFile(remote)
    members = [n for n in archive.namelist() if "/chat_templates/" in n and n.endswith(".jinja")]
    for member in members:
        (folder / Path(member).name).write_bytes(archive.read(member))
    return sorted(Path(member).name for member in members)


def run_in(python: str, code: str, *arguments: str) -> str:
    """Run code in a release's environment, where it can import the worker."""
    variables = {**os.environ, **SETTINGS, "PYTHONPATH": os.pathsep.join(SEARCH_PATH)}
    command = [python, "-B", "-c", code, *arguments]
    return subprocess.check_output(command, env=variables, text=True)


class DoesNotStart(Exception):
    """Its message is the server's log."""


def serve(python: str, model: Path, flags: list[str]) -> contextlib.AbstractContextManager[str]:
    """Serve a tiny Llama with random weights and that folder's tokenizer."""
    sizes = f"--hf-overrides={json.dumps(SIZES)}"
    return started(python, [str(model), *FLAGS.split(), *flags, sizes])


@contextlib.contextmanager
def started(python: str, words: list[str], log_file: Path | None = None) -> Iterator[str]:
    """Run `vllm serve` with these words, on the CPU path. Yields the URL."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [str(Path(python).with_name("vllm")), "serve", *words]
    command += ["--host=127.0.0.1", f"--port={port}"]
    with tempfile.TemporaryDirectory() as site, open(log_file or Path(site, "log"), "w") as log:
        Path(site, "sitecustomize.py").write_text("import vllm_compat_worker.prepare\n")
        variables = {**os.environ, **SETTINGS, "PYTHONPATH": os.pathsep.join([site, *SEARCH_PATH])}
        variables |= SINGLE_THREADED  # Threads that wait for a busy core are many times slower.
        server = subprocess.Popen(
            command, cwd=site, env=variables, stdout=log, stderr=log, start_new_session=True
        )
        try:
            url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + STARTUP_SECONDS
            while not _answers(url):
                if server.poll() is not None:
                    raise DoesNotStart(Path(log.name).read_text())
                if time.monotonic() > deadline:
                    sys.exit(f"The server did not start within {STARTUP_SECONDS} s.")
                time.sleep(0.2)
            yield url
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def _answers(url: str) -> bool:
    with contextlib.suppress(requests.ConnectionError):
        return requests.get(f"{url}/health", timeout=10).ok
    return False
