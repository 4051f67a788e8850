"""Time `lookup` against a bare Python, and the report of 10,000 cells against that of 100.

python benchmarks/pages.py
"""

from __future__ import annotations

import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from measuring import measured
from playwright.sync_api import Page, sync_playwright

from vllm_compat.core.results import CellResult, Finding, Results
from vllm_compat.report.folder import ResultsFolder
from vllm_compat.table import records, site

NAMES = ("Qwen3ForCausalLM", "Qwen/Qwen3-8B", "Llama-3.1-8B-Instruct", "--task", "0.8.5..latest")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
TIMES = 9


def time_lookups(folder: Path) -> None:
    def seconds(*words: str) -> float:
        command = [sys.executable, *words]
        return statistics.median(measured(command, folder, (0,))[0] for _ in range(TIMES))

    bare = seconds("-c", "pass")
    print("| `lookup` | time | times a bare Python's |\n|---|---|---|")
    for name in NAMES:
        taken = seconds("-m", "vllm_compat", "lookup", name)
        print(f"| `{name}` | {taken:.2f} s | {taken / bare:.1f} |")


def write_report(folder: Path, rows: int) -> Path:
    """Each row has 25 releases. A tenth of the cells fail, and a tenth are untested."""
    results = Results()
    for row in range(rows):
        for minor in range(25):
            status = ("fail", "untested", *["pass"] * 8)[(row + minor) % 10]
            found = [Finding.of("load.crash", row, "error", "vllm", message="It stops.")]
            found = found if status == "fail" else []
            facts = f"{row}-{minor}", "load", status, f"Reason {row}.", f"0.{minor}.0", "cpu"
            results.add(CellResult(*facts, row=f"m{row}", findings=[f.id for f in found]), found)
    ResultsFolder(folder).write(results, {}, {})
    return folder / "results.html"


def time_page(page: Page, file: Path, typed: str) -> tuple[float, ...]:
    """Return the seconds until it is painted: opened, filtered by status, and then by name."""
    steps = (
        lambda: page.goto(file.as_uri()),
        lambda: page.locator("#status").select_option("fail"),
        lambda: page.locator("[name=q]").fill(typed),
    )
    rounds = []
    for _ in range(TIMES):
        page.goto("about:blank")
        rounds.append(taken := list[float]())
        for step in steps:
            started = time.monotonic()
            step()
            page.evaluate(PAINTED)
            taken.append(time.monotonic() - started)
    return tuple(map(statistics.median, zip(*rounds, strict=True)))


def main() -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        time_lookups(folder := Path(name))
        site.write(records.load(), folder)
        pages = {
            "a report of 100 cells": (write_report(folder / "small", 4), "m1"),
            "a report of 10,000 cells": (write_report(folder / "large", 400), "m1"),
            "the site": (folder / "index.html", "Gemma 3"),
        }
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        times = {title: time_page(browser.new_page(), *one) for title, one in pages.items()}
        least = next(iter(times.values()))
        print("\n| page | opens | filters by status | by name |\n|---|---|---|---|")
        for title, own in times.items():
            shown = (f"{a:.2f} s ({a / b:.1f})" for a, b in zip(own, least, strict=True))
            print(f"| {title} | {' | '.join(shown)} |")


if __name__ == "__main__":
    main()
