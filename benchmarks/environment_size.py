"""Weigh the newest release's CPU environment against a plain install. Needs about 10 GB.

python benchmarks/environment_size.py
"""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path

from vllm_compat import cli
from vllm_compat.runtime import uv
from vllm_compat.runtime.environments import storage
from vllm_compat.runtime.environments.environment import inspect_interpreter
from vllm_compat.runtime.index import settings


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VLLM_COMPAT_CACHE"] = scratch
        # The self-test shows that it works, and writes the bytecode that counts towards its size.
        test = ["selftest", "--vllm", "latest", "--device", "cpu", "--keep"]
        if cli.main([*test, "--out", f"{scratch}/out"]):
            sys.exit("The lean environment fails its self-test.")
        (lean,), plain = storage.folders(), Path(scratch, "plain")
        for arguments in (
            ("venv", "--no-project", "--python", lean / "bin/python", plain),
            ("pip", "install", "--python", plain / "bin/python", "vllm"),
        ):
            uv.run(*arguments, settings=settings.configured().uv_environment).check_returncode()
        sizes = {folder: storage.size([folder]) for folder in (plain, lean)}
        for folder, size in sizes.items():
            packages = inspect_interpreter(str(folder / "bin/python")).packages
            print(
                f"{folder.name}: vLLM {packages['vllm']}, {len(packages)} packages, {size / 1e9:.2f} GB"
            )
        print(f"{1 - sizes[lean] / sizes[plain]:.1%} smaller")


if __name__ == "__main__":
    main()
