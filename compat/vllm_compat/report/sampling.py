"""Warn where two releases in one run sample the same model's plain request differently.

No cell can tell by itself, so this is done once the cells are gathered, from their `details`.
"""

import dataclasses
import json

from packaging.version import Version

from vllm_compat.core.results import CellResult, Finding, Results


def add_differences(results: Results) -> None:
    """Give each cell a finding if the release before it in the run has other sampling defaults."""
    latest: dict[tuple[str, str], CellResult] = {}
    for place, cell in sorted(enumerate(results.cells), key=lambda one: Version(one[1].vllm)):
        if not isinstance(cell.details.get("sampling"), dict):
            continue
        earlier, latest[cell.check, cell.row] = latest.get((cell.check, cell.row)), cell
        if earlier and (finding := _difference(earlier, cell)):
            results.findings[finding.id] = finding
            names = list(dict.fromkeys([*cell.findings, finding.id]))
            results.cells[place] = dataclasses.replace(cell, findings=names)


def _difference(earlier: CellResult, later: CellResult) -> Finding | None:
    before, after = earlier.details["sampling"], later.details["sampling"]
    kept = {name: value for name, value in before.items() if after.get(name, value) != value}
    if not kept:
        return None
    was, now = (", ".join(f"{k} {json.dumps(one[k])}" for k in kept) for one in (before, after))
    return Finding.of(
        "sampling.defaults",
        (later.model, earlier.vllm, later.vllm, kept),
        "warning",
        "vllm",
        message=f"A plain request to {later.name} gets {was} on vLLM {earlier.vllm}, and {now} on "
        f"{later.vllm}. Its answers change with the upgrade.",
        name=min(kept),
        vllm=[later.vllm],
        fix={
            "summary": "Set these in each request, so that no release chooses them.",
            **dict.fromkeys(("python", "serve", "script")),
            "verified": False,
        },
        details={"baseline": earlier.vllm, "before": before, "after": after},
    )
