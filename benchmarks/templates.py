"""Time every template of the trl wheel, and put each error to a real `vllm serve`.

python benchmarks/templates.py [--confirm]
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import requests
from packaging.version import Version

from vllm_compat.checks.script import stand_ins_file, worker_function
from vllm_compat.checks.template.faults import find_faults
from vllm_compat.checks.template.scripts import SMALL_CONFIG
from vllm_compat.runtime.index import projects
from vllm_compat.runtime.index.wheels import RangeFile
from vllm_compat.runtime.workers import SETTINGS

STARTUP_SECONDS = 600


def unpack_templates(folder: Path) -> list[str]:
    (wheel,) = projects.releases("trl")[Version("1.20.0")].wheels
    remote = RangeFile(wheel.url, wheel.size)
    remote.span(0, wheel.size or 0)
    archive = zipfile.ZipFile(remote)
    members = [n for n in archive.namelist() if "/chat_templates/" in n and n.endswith(".jinja")]
    for member in members:
        (folder / Path(member).name).write_bytes(archive.read(member))
    return sorted(Path(member).name for member in members)


def check(folder: Path, names: list[str]) -> dict[str, Any]:
    command = [sys.executable, "-m", "vllm_compat", "template", *names, "--fresh", "--out", "out"]
    subprocess.run(command, cwd=folder, capture_output=True, check=False)
    return json.loads((folder / "out/results.json").read_text())


@contextlib.contextmanager
def serve(python: str, folder: Path) -> Iterator[str]:
    (folder / "model").mkdir()
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(stand_ins_file())
    setup = "import json, pathlib, tokenizers, transformers\nfolder = pathlib.Path('model')\n"
    setup += worker_function("plain", "save_byte_tokenizer") + "save_byte_tokenizer(folder)\n"
    subprocess.run(
        [python, "-c", setup + SMALL_CONFIG.format(vocabulary=512)], cwd=folder, check=True
    )
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = f"""serve model --host 127.0.0.1 --port {port} --load-format dummy --dtype float32
        --enforce-eager --trust-request-chat-template --enable-auto-tool-choice --tool-call-parser pythonic"""
    variables = {**os.environ, **SETTINGS, "PYTHONPATH": str(folder / "site")}
    command = [str(Path(python).with_name("vllm")), *options.split()]
    with open(folder / "server.log", "w") as log:
        server = subprocess.Popen(
            command, cwd=folder, env=variables, stdout=log, stderr=log, start_new_session=True
        )
    try:
        url = f"http://127.0.0.1:{port}"
        for _ in range(STARTUP_SECONDS):
            if server.poll() is not None:
                sys.exit((folder / "server.log").read_text()[-3000:])
            with contextlib.suppress(requests.ConnectionError):
                requests.get(f"{url}/health", timeout=10)
                break
            time.sleep(1)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def is_confirmed(url: str, template: str, finding: dict[str, Any]) -> bool:
    def complete(request: dict[str, Any]) -> dict[str, Any]:
        body = {**request, "chat_template": template, "max_tokens": 1, "temperature": 0}
        reply = requests.post(
            f"{url}/v1/chat/completions", json={**body, "return_token_ids": True}, timeout=300
        )
        return reply.json()

    def prompt(request: dict[str, Any]) -> str:
        tokens = {"tokens": complete(request)["prompt_token_ids"]}
        return requests.post(f"{url}/detokenize", json=tokens, timeout=60).json()["prompt"]

    request = finding["details"]["request"]
    if finding["code"] == "template.crash":
        return finding["error"].partition(": ")[2] in complete(request).get("error", {}).get(
            "message", ""
        )
    return any(
        (f.code, f.piece) == (finding["code"], finding["name"])
        for f in find_faults(request, prompt)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--confirm", action="store_true")
    confirm = parser.parse_args().confirm
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        results = check(folder, unpack_templates(folder))
        cells, (environment,) = results["cells"], results["environments"]
        first, *later = (cell["seconds"] for cell in cells)
        mean = statistics.mean(later)
        print(
            f"vLLM {environment['vllm']}: {dict(collections.Counter(c['status'] for c in cells))}"
        )
        print(f"first template {first:.1f} s; then {mean:.2f} s each (at most {max(later):.2f} s)")
        print(f"a further template is {first / mean:.0f} times faster than one in a fresh process")
        errors = {f["id"]: f for f in results["findings"] if f["severity"] == "error"}
        kinds = collections.defaultdict(list)
        with serve(environment["python"], folder) if confirm else contextlib.nullcontext() as url:
            for cell in cells:
                template = (folder / cell["template"]).read_text()
                for finding in (errors[name] for name in cell["findings"] if name in errors):
                    kind = finding["code"], finding["name"] or finding["error"]
                    kinds[kind].append(
                        (cell["template"], url and is_confirmed(url, template, finding))
                    )
        for kind, found in sorted(kinds.items()):
            confirmed = f", {sum(yes for _, yes in found)} confirmed" if confirm else ""
            print(
                f"{len(found)} x {': '.join(kind)}{confirmed}\n    {' '.join(name for name, _ in found)}"
            )


if __name__ == "__main__":
    main()
