"""Time a rerun of 100 cells against their first run, and 10,000 cells against 1,000.

python benchmarks/matrices.py
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from measuring import measured

from vllm_compat.runtime.index import selection

FAMILIES = ("Llama", "Qwen2", "Qwen3", "Gemma", "Phi3", "Granite", "Olmo2", "OPT", "Glm", "Mixtral")
RUN = [sys.executable, "-m", "vllm_compat", "run", "matrix.toml", "--out", "out"]
PYTEST = [sys.executable, "-m", "pytest", "--compat-matrix", "matrix.toml", "--compat-out", "out"]


def write_matrix(folder: Path, models: int, releases: list[str]) -> None:
    entries = ",\n".join(
        f'{{ id = "arch:{FAMILIES[n % len(FAMILIES)]}ForCausalLM", options = {{ seed = {n} }} }}'
        for n in range(models)
    )
    text = f'vllm = {json.dumps(releases)}\nchecks = "load"\nmodels = [{entries}]\n'
    (folder / "matrix.toml").write_text(text)


def count(folder: Path, **wanted: object) -> int:
    cells = json.loads((folder / "out/results.json").read_text())["cells"]
    return sum(wanted.items() <= cell.items() for cell in cells)


def show(name: str, small: tuple[float, ...], large: tuple[float, ...]) -> None:
    figures = [f"{wall:.1f} s ({processor:.1f} s)" for wall, processor, _ in (small, large)]
    ratio = f"{large[0] / small[0]:.1f} ({large[1] / small[1]:.1f})"
    print(f"| {name} | {' | '.join(figures)} | {ratio} |")


def rerun(folder: Path, release: str) -> None:
    write_matrix(folder, 100, [release])
    first = measured([*RUN, "--fresh"], folder)
    again = measured(RUN, folder)
    assert count(folder, status="pass", reused=True) == 100
    show("100 cells: the rerun, and the first run", again, first)


def growth(folder: Path) -> None:
    """With the GPU hidden, CUDA cells are planned, judged `untested`, saved and reported."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    releases = selection.select("vllm", ["minors"])[-10:]
    for name, command in (
        ("the command", [*RUN, "--device", "cuda"]),
        ("pytest", [*PYTEST, "-m", "gpu"]),
    ):
        figures = []
        for models in (100, 1000):
            write_matrix(folder, models, releases)
            figures.append(measured(command, folder, statuses=(0, 1, 3)))
            assert count(folder, status="untested") == models * len(releases)
        show(f"{name}: 1,000 cells, and 10,000", *figures)
        print(f"| {name}: peak memory at 10,000 | | {figures[1][2]:.0f} MB | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", default="0.8.5", help="the release for the rerun")
    parser.add_argument("--only", choices=("rerun", "growth"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.only != "growth":
            rerun(Path(folder), arguments.vllm)
        if arguments.only != "rerun":
            growth(Path(folder))


if __name__ == "__main__":
    main()
