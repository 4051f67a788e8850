"""Time every template of the trl wheel, and put each error to a real `vllm serve`.

python benchmarks/templates.py [--confirm]
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import requests
from serving import run_in, serve, unpack_templates

from vllm_compat.checks.template.faults import find_faults
from vllm_compat.checks.tools.server import BLANK

FLAGS = "--trust-request-chat-template --enable-auto-tool-choice --tool-call-parser pythonic"


def check(folder: Path, names: list[str]) -> dict[str, Any]:
    command = [sys.executable, "-m", "vllm_compat", "template", *names, "--fresh", "--out", "out"]
    subprocess.run(command, cwd=folder, capture_output=True, check=False)
    return json.loads((folder / "out/results.json").read_text())


def real_server(python: str, folder: Path) -> contextlib.AbstractContextManager[str]:
    code = "import pathlib, sys; from vllm_compat_worker.probes import tokenizer\n"
    code += f"tokenizer.generate_marked_model(pathlib.Path(sys.argv[1]), {BLANK})"
    run_in(python, code, str(folder / "model"))
    return serve(python, folder / "model", FLAGS.split())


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
        (f.code, f.name) == (finding["code"], finding["name"]) for f in find_faults(request, prompt)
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
        server = real_server(environment["python"], folder) if confirm else contextlib.nullcontext()
        with server as url:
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
