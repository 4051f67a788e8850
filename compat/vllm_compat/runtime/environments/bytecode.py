"""Compile what every engine imports, and pass bytecode on from one environment to the next."""

import concurrent.futures
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from vllm_compat.core import processes
from .environment import SITE_PACKAGES

# These are two thirds of what starting an engine imports. Python compiles the rest as it meets it.
PACKAGES = (
    *("torch", "torchvision", "torchaudio", "vllm", "transformers", "triton", "sympy", "mpmath"),
    *("numpy", "networkx", "pydantic", "huggingface_hub", "fastapi", "aiohttp", "jinja2"),
)
SELDOM_IMPORTED = {
    *("tests", "testing", "benchmarks", "models", "third_party", "_vendor", "f2py", "distutils"),
    *("physics", "stats", "plotting", "kv_transfer", "onnx"),
}
MAX_PROCESSES = 8


def prepare(environment: Path, donors: list[Path]) -> None:
    sources = sorted(_sources(environment))
    for donor in donors:
        share(donor, environment)
    count = min(os.cpu_count() or 1, MAX_PROCESSES, len(sources))
    command = [str(environment / "bin/python"), "-I", "-S", "-m", "compileall", "-qq", "-i", "-"]

    def compile_part(part: int) -> None:
        # A file that does not compile is one that nothing imports.
        processes.run(command, stdin="\n".join(sources[part::count]))

    with concurrent.futures.ThreadPoolExecutor(MAX_PROCESSES) as pool:
        list(pool.map(compile_part, range(count)))


def _sources(environment: Path) -> Iterator[str]:
    for packages in environment.glob(SITE_PACKAGES):
        for package in PACKAGES:
            for parent, folders, names in os.walk(packages / package):
                folders[:] = [name for name in folders if name not in SELDOM_IMPORTED]
                yield from (f"{parent}/{name}" for name in names if name.endswith(".py"))


def share(giver: Path, taker: Path) -> None:
    """Link the bytecode of every source file that is one and the same in both environments."""
    for parent, _, names in os.walk(giver / "lib"):
        theirs = Path(parent)
        if theirs.name != "__pycache__":
            continue
        ours = taker / theirs.relative_to(giver)
        for name in names:
            source = f"{name.partition('.')[0]}.py"
            with contextlib.suppress(OSError):
                if ours.with_name(source).samefile(theirs.with_name(source)):
                    ours.mkdir(exist_ok=True)
                    os.link(theirs / name, ours / name)
