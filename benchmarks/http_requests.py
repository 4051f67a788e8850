"""Time the `requests` command: a further request, and a large log.

python benchmarks/http_requests.py RELEASE
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

from measuring import measured

from vllm_compat.checks.context import Context
from vllm_compat.checks.registry import CHECKS
from vllm_compat.core.settings import Settings
from vllm_compat.run.planning import plan

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONAL = {
    "temperature": 0.7,
    "top_p": 0.9,
    "stream": True,
    "seed": 1,
    "stop": ["\n"],
    "user": "a",
}
FEW, MANY = 10, 100


def write_log(path: Path, count: int) -> Path:
    """Write chats of about 1 KB, each with other texts and another choice of fields."""
    chance = random.Random(0)
    with open(path, "w") as file:
        for number in range(count):
            turns = [{"role": "user", "content": f"Question {number}. " * chance.randint(5, 100)}]
            chosen = {key: value for key, value in OPTIONAL.items() if chance.random() < 0.5}
            body = {"model": "chat", "messages": turns, "max_tokens": 20 + number % 500, **chosen}
            print(json.dumps({"url": "/v1/chat/completions", "body": body}), file=file)
    return path


def seconds_for(log: Path, release: str, context: Context) -> float:
    axes = {"requests": str(log), "models": MODEL, "vllm": release, "checks": "requests"}
    (cell,) = plan([], axes, context.settings)
    began = time.monotonic()
    assert CHECKS["requests"].run(cell, context).status == "pass"
    return time.monotonic() - began


def main(release: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, context = Path(name), Context(Settings(), "cpu", lambda line: None)
        few, many = (write_log(folder / str(count), count) for count in (FEW, MANY))
        first, second = (
            min(seconds_for(log, release, context) for _ in range(3)) for log in (few, many)
        )
        context.close()
        further = (second - first) / (MANY - FEW)
        print(f"a cell of {FEW}: {first:.1f} s; a further request: {further * 1000:.0f} ms")
        for count in (10_000, 100_000):
            log = write_log(folder / "log", count)
            command = [sys.executable, "-m", "vllm_compat", "requests", "log", "--model", MODEL]
            wall, _, _ = measured([*command, "--vllm", release, "--fresh"], folder)
            again, _, memory = measured([*command, "--vllm", release], folder)
            print(
                f"{count:,} requests, {log.stat().st_size / 1e6:.0f} MB: {wall:.1f} s; "
                f"{again:.1f} s and {memory:.0f} MB to read them and reuse the verdict"
            )


if __name__ == "__main__":
    main(sys.argv[1])
