"""Time `vllm-compat api` against ty run once per release, and count the bytes it downloads.

python benchmarks/signatures.py --ty "$(which ty)"
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import measured
from packaging.version import Version

from vllm_compat.checks.signature.check import Checker
from vllm_compat.core.settings import Settings
from vllm_compat.inputs.clients import find_client
from vllm_compat.inputs.trees import SourceTree, pick_wheel, release_tree
from vllm_compat.matrix.cells import Cell
from vllm_compat.runtime.environments.environment import Request
from vllm_compat.runtime.index import projects, selection


def unpack(tree: SourceTree, folder: Path) -> None:
    for name in tree.names:
        if name.endswith((".py", ".pyi")):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(tree.read(name))


def from_cold(client: str, versions: list[str]) -> None:
    checker, subject = Checker(Settings(fresh=True, jobs=1)), find_client(client, Path.cwd())
    cells = [Cell("signature", Request(version), client=subject) for version in versions]
    started = time.monotonic()
    checker.prepare(cells)
    for cell in cells:
        checker.run(cell)
    releases = projects.releases("vllm")
    total = sum(pick_wheel(releases[Version(version)]).size or 0 for version in versions)
    share = f" of {total / 1e6:.0f} MB ({checker.downloaded / total:.2%})" if total else ""
    seconds = time.monotonic() - started
    print(f"cold: {checker.downloaded / 1e6:.0f} MB{share} downloaded, in {seconds:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ty", default="ty")
    parser.add_argument("--client", default="lm-eval==0.4.11")
    parser.add_argument("--vllm", default=">=0.4.2")
    parser.add_argument("--every", type=int, default=1, help="run ty on every nth release only")
    parser.add_argument("--cold", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    versions = selection.select("vllm", [arguments.vllm])
    if arguments.cold:
        return from_cold(arguments.client, versions)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["VLLM_COMPAT_CACHE"] = str(scratch / "cache")
        # As in an installed package, our modules are compiled once, by the run from cold.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(scratch / "bytecode")
        # In a process of its own, or its memory would count towards that of later children.
        subprocess.run([sys.executable, __file__, *sys.argv[1:], "--cold"], check=True)
        ours = [sys.executable, "-m", "vllm_compat", "api", arguments.client, "--fresh"]
        ours += ["--vllm", arguments.vllm]
        runs, theirs, sample = [measured(ours, scratch)], [], versions[:: arguments.every]
        unpack(find_client(arguments.client, Path.cwd()).tree, scratch / "client")
        for index, version in enumerate(sample):
            with tempfile.TemporaryDirectory(dir=scratch) as release:
                unpack(release_tree(version), Path(release))
                command = [arguments.ty, "check", "--extra-search-path", release, "."]
                theirs.append(measured(command, scratch / "client"))
            if index in (len(sample) // 2, len(sample) - 1):
                runs.append(measured(ours, scratch))
    wall, processor, memory = sorted(runs)[len(runs) // 2]
    scale = len(versions) / len(sample)
    ty_wall, ty_processor = (scale * sum(run[part] for run in theirs) for part in (0, 1))
    print(f"{len(versions)} releases; ty ran on {len(sample)}; median of {len(runs)} runs of ours")
    print(f"vllm-compat: {wall:.1f} s wall, {processor:.1f} s processor, {memory:.0f} MB")
    print(f"ty:          {ty_wall:.1f} s wall, {ty_processor:.1f} s processor")
    print(f"ratio:       {ty_wall / wall:.1f} wall, {ty_processor / processor:.1f} processor")


if __name__ == "__main__":
    main()
