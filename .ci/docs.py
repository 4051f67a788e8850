"""Run the commands of the README and the how-to pages as written, in a clone with empty caches.

This installs several vLLM releases afresh and runs the tests, so it is not part of `.ci/run`.
Name pages to run only those, after the README's first command.
"""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
# These hold measurements, which have commands of their own in benchmarks/.
MEASURED = ("performance.md", "architectures.md", "environments.md")
PAGES = [
    "README.md",
    *(f"docs/{p.name}" for p in sorted(ROOT.glob("docs/*.md")) if p.name not in MEASURED),
]
LEFT_OUT = re.compile(r"^#|# needs |# takes long")
# Most examples show a fault, and so exit 1 after a report. That must not hide a cell in `error`.
REPORT = re.compile(r"\b(Results|Reply): \S+\s*\Z")
TROUBLE = re.compile(r"(?m)^[\w ,()]*\b\d+ error\b.*Results: |^Traceback")
# An example of a cell without a verdict exits 3.
UNTESTED = re.compile(r"(?m)^1 untested\. ")
CACHES = ("VLLM_COMPAT_CACHE", "HF_HOME", "PIP_CACHE_DIR")


def commands(page: str) -> list[str]:
    text = (ROOT / page).read_text(encoding="utf-8")
    lines = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", text)).splitlines()
    programs = re.findall(r"(?ms)^```python\n(from vllm_compat.*?)^```", text)
    lines += [shlex.join(["python", "-c", program]) for program in programs]
    return [line for line in lines if not LEFT_OUT.search(line)]


def works(line: str, folder: str, variables: dict[str, str]) -> bool:
    started = time.monotonic()
    ran = subprocess.run(
        line,
        shell=True,
        cwd=folder,
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    statuses = (0, 1) if line.startswith("vllm-compat") and REPORT.search(ran.stdout) else (0,)
    statuses = (3,) if UNTESTED.search(ran.stdout) else statuses
    is_right = ran.returncode in statuses and not TROUBLE.search(ran.stdout)
    took = f"status {ran.returncode}, {time.monotonic() - started:.0f} s"
    print(f"{'ok' if is_right else 'BROKEN'} ({took}): {line}")
    print(*ran.stdout.splitlines()[-1 if is_right else -200 :], sep="\n", flush=True)
    return is_right


def main(pages: list[str]) -> int:
    lines = [line for page in pages for line in commands(page)]
    lines = lines if pages[0] == PAGES[0] else [commands(PAGES[0])[0], *lines]
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["git", "clone", "--quiet", ROOT, f"{scratch}/clone"], check=True)
        venv.create(f"{scratch}/venv", with_pip=True)
        variables = {**os.environ, **{name: f"{scratch}/{name}" for name in CACHES}}
        variables.update(PATH=f"{scratch}/venv/bin:{os.environ['PATH']}", PYTHONPATH="")
        outcomes = [works(line, f"{scratch}/clone", variables) for line in lines]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or PAGES))
