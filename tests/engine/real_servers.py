"""Real servers with real weights, on loopback."""

import contextlib
import runpy
from pathlib import Path

from vllm_compat.runtime.environments import building
from vllm_compat.runtime.environments.environment import Request

SERVING = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/serving.py"))
FLAGS = ["--served-model-name=chat", "--dtype=float32", "--enforce-eager", "--max-num-seqs=16"]


def python_of(release):
    with building.use(Request(release), print, "cpu") as environment:
        return environment.python


@contextlib.contextmanager
def serving(release, folder, *flags, length=512, log=None):
    words = [str(folder), *FLAGS, f"--max-model-len={length}", *map(str, flags)]
    with SERVING["started"](python_of(release), words, log) as url:
        yield url
