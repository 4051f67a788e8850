"""Turn the results of `run --model "arch:*"` into the table's verdicts."""

import re
from collections.abc import Iterator
from datetime import date
from pathlib import Path

from vllm_compat.core.results import COVERAGE, CellResult, Results
from vllm_compat.inputs.models import ARCH_PREFIX
from vllm_compat.report.reading import locate, read_results
from .records import UNCOMPARED, Run, Verdict

ONLY_RUNS = (
    "It is built at full size and runs without a crash, from a made-up config and random weights. "
    "transformers lacks it, so nothing checks its results."
)
# transformers also puts a folder's path after the hub's address.
LOCAL_PATH = re.compile(r"(?:(?<![\w:/.])|(?<=\w/))/(?:[\w.@+-]+/)+")
# These differ from release to release, and would keep equal verdicts apart.
PARTICULARS = re.compile(
    r"(?<=^transformers) [\d.]+| (?:Log-probabilities|The results) are within .*|(?<=\bmodel)-\w{8}(?= does)"
)


def read(folder: Path) -> dict[str, Run]:
    day = date.fromtimestamp(locate(str(folder)).stat().st_mtime)
    return of_results(read_results(folder), str(day))


def of_results(results: Results, day: str) -> dict[str, Run]:
    runs: dict[str, Run] = {}
    for cells in _by_architecture(results):
        load = cells[0]
        if verdict := _verdict(cells, results):
            run = runs.setdefault(load.vllm, Run(day, load.evidence, str(load.transformers)))
            run.verdicts[str(load.model).removeprefix(ARCH_PREFIX)] = verdict
    return runs


def _by_architecture(results: Results) -> Iterator[list[CellResult]]:
    """Yield each architecture's load cell on a release, and then any pooling cell."""
    plain = [c for c in results.cells if c.row == c.model and c.row.startswith(ARCH_PREFIX)]
    pooling = {(cell.row, cell.vllm): cell for cell in plain if cell.check == "pooling"}
    for cell in plain:
        # Without its pooling cell, as in an interrupted run, a load shows only that it starts.
        is_whole = cell.id.replace("load[", "pooling[", 1) not in results.unfinished
        if cell.check == "load" and is_whole:
            yield [cell, *filter(None, [pooling.get((cell.row, cell.vllm))])]


def _verdict(cells: list[CellResult], results: Results) -> Verdict | None:
    """Return the cells' verdict, or None where the machine may have decided it."""
    cell = next((cell for cell in cells if cell.status != "pass"), cells[-1])
    names = dict.fromkeys(name for cell in cells for name in cell.findings)
    findings = [results.findings[name] for name in names]
    if cell.status == "error" or any(f.details.get("timed_out") for f in findings):
        return None
    if cell.status == "pass":
        warnings = tuple(_portable(f.message) for f in findings if f.severity == "warning")
        if "uncompared-run" in cell.covered:
            return Verdict(UNCOMPARED, ONLY_RUNS, warnings=warnings)
        return Verdict("pass", _coverage(cells), warnings=warnings)
    if cell.status != "fail":
        return Verdict(cell.status, _portable(cell.reason))
    error = next(f for f in findings if f.severity == "error")
    fix, is_crash = error.fix or {}, error.code.endswith(".crash")
    # A finding is shared between releases, and the cell has this release's own figures.
    reason = f"{error.message} {error.error}" if is_crash else cell.reason
    flags = re.search(r"(?:^|\s)(--.*)", fix.get("serve") or "")
    summary, is_verified = _portable(fix.get("summary", "")), bool(fix.get("verified"))
    return Verdict(
        "fail", _portable(reason), error.code, summary, flags[1] if flags else "", is_verified
    )


def _coverage(cells: list[CellResult]) -> str:
    covered = dict.fromkeys(name for cell in cells for name in cell.covered if name != "config")
    gaps = dict.fromkeys(gap["name"] for cell in cells for gap in cell.not_covered)
    is_borrowed = cells[0].details.get("implementation") == "transformers"
    parts = [
        f"{verb} {', '.join(COVERAGE.get(name, name) for name in names)}"
        for verb, names in (("covers", covered), ("does not cover", gaps))
        if names
    ]
    if is_borrowed:
        parts.append("runs through the transformers backend")
    text = "; ".join(parts) or "agrees with transformers"
    return f"{text[0].upper()}{text[1:]}."


def _portable(text: str) -> str:
    return PARTICULARS.sub("", LOCAL_PATH.sub("", " ".join(text.split())))
