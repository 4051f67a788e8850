"""Draw seeded examples with Hypothesis, once, in a process of their own."""

import functools
import importlib.metadata
import json
import sys
import tempfile
from typing import Any

from vllm_compat.core import cache, processes
from vllm_compat.core.errors import HarnessError
from vllm_compat.core.files import digest


@functools.cache
def draw(module: str, argument: str) -> list[Any]:
    """Run a module of Hypothesis strategies with `argument`, and return its examples."""
    version = importlib.metadata.version("hypothesis")
    key = f"drawn-{digest(module, argument, version, cache.harness_digest())}"
    drawn: list[Any] | None = cache.load("verdicts", key)
    if drawn is None:
        # Hypothesis draws on whichever modules are loaded, and writes to the working folder.
        with tempfile.TemporaryDirectory() as scratch:
            command = [sys.executable, "-m", f"{__package__}.{module}", argument]
            ran = processes.run(command, cwd=scratch)
        if ran.returncode:
            raise HarnessError(f"Cannot draw examples: {ran.stderr.strip().splitlines()[-1:]}")
        drawn = json.loads(ran.stdout)
        cache.store("verdicts", key, drawn)
    return drawn or []
