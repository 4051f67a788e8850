"""Time hybrid, sparse and vision cells, beside those of an earlier commit.

python benchmarks/heavy_cells.py --before cacb495 --vllm 0.36.0
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from vllm_compat.core.settings import Settings
from vllm_compat.run.planning import plan
from vllm_compat.run.session import Session

ROOT = Path(__file__).parents[1]
# It starts the worker, and is not counted.
FIRST = "MistralForCausalLM"
MODELS = {
    "hybrid": ("Qwen3NextForCausalLM", "Qwen3_5ForCausalLM", "NemotronHForCausalLM"),
    "sparse": ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", "DeepseekV4ForCausalLM"),
    "vision": (
        "Qwen2_5_VLForConditionalGeneration",
        "Qwen3VLForConditionalGeneration",
        "Gemma3ForConditionalGeneration",
    ),
}


def interpreter_of(release: str) -> str:
    settings = Settings(device="cpu")
    (cell,) = plan([], {"vllm": release, "models": [f"arch:{FIRST}"], "checks": "load"}, settings)
    session = Session(settings, print)
    try:
        return str(session.judge(cell).environment["python"])
    finally:
        session.close()


def cells_of(source: Path, python: str) -> dict[str, dict[str, object]]:
    """Run every model with the source in this folder, in one environment and on one worker."""
    names = [FIRST, *(name for names in MODELS.values() for name in names)]
    command = [sys.executable, "-m", "vllm_compat", "run", "--check=load", "--device=cpu"]
    command += ["--jobs=1", "--fresh", f"--python={python}", "--out=out"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [*command, *(f"--model=arch:{name}" for name in names)],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": str(source / "compat")},
            capture_output=True,
        )
        cells = json.loads(Path(folder, "out/results.json").read_text())["cells"]
    return {cell["model"].removeprefix("arch:"): cell for cell in cells}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--before", required=True, metavar="COMMIT")
    parser.add_argument("--vllm", default="latest")
    arguments = parser.parse_args()
    python = interpreter_of(arguments.vllm)
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", arguments.before, "compat"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        before = cells_of(Path(folder), python)
    now, ratios = cells_of(ROOT, python), []
    print(
        f"| kind | architecture | {arguments.before} | now | times faster |\n|---|---|---|---|---|"
    )
    for kind, names in MODELS.items():
        for name in names:
            pair = before[name], now[name]
            old, new = (float(str(cell["seconds"])) for cell in pair)
            if all(cell["status"] == "pass" for cell in pair):
                ratios.append(old / new)
                print(f"| {kind} | {name} | {old:.1f} s | {new:.1f} s | {old / new:.1f} |")
            else:
                print(f"| {kind} | {name} | {pair[0]['status']} | {pair[1]['status']} | |")
    print(f"The median cell is {statistics.median(ratios):.1f} times faster.")


if __name__ == "__main__":
    main()
