"""Run the commands of the README and the how-to pages as written, in a clone with empty caches.

This installs several vLLM releases afresh, so it is not part of `.ci/run`. Name pages to run only those.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
HOW_TO = ("checkpoints", "templates", "clients", "live", "triage", "matrix", "ci")
PAGES = ["README.md", *(f"docs/{name}.md" for name in HOW_TO)]
# `.ci/run` runs the tests, and each benchmark is run for its own figures.
LEFT_OUT = re.compile(r"# needs (a GPU|GitHub)|&& pytest\b|benchmarks/")
CACHES = ("VLLM_COMPAT_CACHE", "HF_HOME", "PIP_CACHE_DIR")


def commands(page: str) -> list[str]:
    blocks = re.findall(r"(?ms)^```sh\n(.*?)^```", (ROOT / page).read_text())
    return [line for block in blocks for line in block.splitlines() if not LEFT_OUT.search(line)]


def main(pages: list[str]) -> int:
    broken = 0
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["git", "clone", "--quiet", ROOT, f"{scratch}/clone"], check=True)
        venv.create(f"{scratch}/venv", with_pip=True)
        variables = {**os.environ, **{name: f"{scratch}/{name}" for name in CACHES}}
        variables.update(PATH=f"{scratch}/venv/bin:{os.environ['PATH']}", PYTHONPATH="")
        for line in [line for page in dict.fromkeys([PAGES[0], *pages]) for line in commands(page)]:
            started = time.monotonic()
            place = {"cwd": f"{scratch}/clone", "env": variables}
            ran = subprocess.run(line, shell=True, capture_output=True, text=True, **place)
            # Most examples show a fault, which is status 1.
            is_verdict = (
                ran.returncode == 1
                and line.startswith("vllm-compat")
                and "Traceback" not in ran.stderr
            )
            print(
                f"status {ran.returncode}, {time.monotonic() - started:4.0f} s: {line}", flush=True
            )
            if ran.returncode and not is_verdict:
                broken += 1
                print(ran.stdout[-2000:], ran.stderr[-2000:], flush=True)
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or PAGES))
