"""The seeded conversations that every template is tried on."""

from __future__ import annotations

import functools
import importlib.metadata
import json
import subprocess
import sys
import tempfile

from .. import cache
from ..errors import HarnessError
from ..files import digest
from .shapes import Request


@functools.cache
def generated_conversations(via: str) -> list[Request]:
    key = f"conversations-{digest(via, importlib.metadata.version('hypothesis'), cache.harness_digest())}"
    requests: list[Request] | None = cache.load("verdicts", key)
    if requests is None:
        # Hypothesis draws on whichever modules are loaded, and writes to the working folder.
        with tempfile.TemporaryDirectory() as scratch:
            command = [sys.executable, "-m", f"{__package__}.strategies", via]
            result = subprocess.run(
                command, capture_output=True, text=True, cwd=scratch, check=False
            )
        if result.returncode:
            raise HarnessError(
                f"Cannot generate conversations: {result.stderr.strip().splitlines()[-1:]}"
            )
        requests = json.loads(result.stdout)
        cache.store("verdicts", key, requests)
    return requests or []
