"""Run the uv that was installed with us."""

import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w
from uv import find_uv_bin

from vllm_compat.core import cache, processes
from vllm_compat.core.secrets import scrub
from . import uv_settings

MAX_AVOIDED = 3


def run(
    *arguments: str | os.PathLike[str],
    stdin: str = "",
    settings: dict[str, str] | None = None,
    config: dict[str, Any] | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run uv with `settings` as variables, and with only those of the user's that may pass.

    `config` is added to what the user's files say.
    """
    # With a cache of our own, clearing an environment really frees its space.
    variables = {"UV_CACHE_DIR": str(cache.section("uv")), **uv_settings.variables()}
    variables.update(settings or {}, NO_COLOR="1")
    # Only this user can open the folder, which matters since an index's URL may hold a password.
    with tempfile.TemporaryDirectory(prefix="vllm-compat-") as scratch:
        file = Path(scratch, "uv.toml")
        file.write_text(tomli_w.dumps(uv_settings.from_files() | (config or {})), encoding="utf-8")
        command: list[str | os.PathLike[str]] = [find_uv_bin(), "--config-file", file, *arguments]
        return processes.run(command, stdin=stdin, variables=variables)


def complaint(result: subprocess.CompletedProcess[str]) -> str:
    """Return uv's explanation on one line, without its warnings, hints or any password."""
    text = result.stderr
    if start := re.search(r"^\s*(error:|×)", text, re.MULTILINE):
        text = text[start.end() :]
    words = " ".join(re.sub(r"[╰├│─▶]", " ", text.partition("hint:")[0]).split())
    return scrub(words)[:700]


def avoiding_unbuildable(wanted: Sequence[str], error: BaseException) -> list[str] | None:
    """Return the requirements without the version that `error` failed to build, if it names one.

    A dependency may lack a wheel in just one version, and need C libraries to build.
    """
    unbuilt = re.search(r"Failed to build `([\w.-]+)==([^`]+)`", str(error))
    avoided = sum("!=" in requirement for requirement in wanted[-MAX_AVOIDED:])
    if not (unbuilt and wanted) or avoided == MAX_AVOIDED:
        return None
    return [*wanted, f"{unbuilt[1]}!={unbuilt[2]}"]
