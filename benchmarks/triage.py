"""Time `triage --no-run` against `api` on lm-eval, both with warm sources.

python benchmarks/triage.py
"""

from __future__ import annotations

import statistics
import sys
import tempfile
from pathlib import Path

from measuring import measured

REPORTS = Path(__file__).parents[1] / "tests/triage/reports"


def seconds(*arguments: str) -> float:
    """The second of two runs, since the first fetches the sources."""
    command = [sys.executable, "-m", "vllm_compat", *arguments, "--fresh"]
    with tempfile.TemporaryDirectory() as scratch:
        return [measured(command, Path(scratch), (0, 1, 3))[0] for _ in range(2)][1]


def main() -> None:
    api = seconds("api", "lm-eval==0.4.11")
    times = {p.name: seconds("triage", str(p), "--no-run") for p in sorted(REPORTS.iterdir())}
    for name, own in times.items():
        print(f"{name}: {own:.1f} s, {own / api:.2f} of api's")
    print(
        f"api: {api:.1f} s; the median report takes {statistics.median(times.values()) / api:.2f} of that"
    )


if __name__ == "__main__":
    main()
