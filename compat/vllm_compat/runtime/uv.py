"""Run the uv that was installed with us."""

import os
import re
import subprocess

from uv import find_uv_bin

from vllm_compat.core import cache, processes
from vllm_compat.core.secrets import scrub


def run(
    *arguments: str | os.PathLike[str], stdin: str = "", settings: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    # With a cache of our own, clearing an environment really frees its space.
    environment = {"UV_CACHE_DIR": str(cache.section("uv")), **os.environ, "NO_COLOR": "1"}
    environment.update(settings or {})
    # A cutoff of the user's would clash with the release's own, and with `--resolve today`.
    environment.pop("UV_EXCLUDE_NEWER", None)
    return processes.run([find_uv_bin(), *arguments], stdin=stdin, variables=environment)


def complaint(result: subprocess.CompletedProcess[str]) -> str:
    """uv's explanation on one line, without its warnings, hints or any password."""
    text = result.stderr
    if start := re.search(r"^\s*(error:|×)", text, re.MULTILINE):
        text = text[start.end() :]
    words = " ".join(re.sub(r"[╰├│─▶]", " ", text.partition("hint:")[0]).split())
    return scrub(words)[:700]
