"""The sentence that says which releases a client's source fits."""

import itertools

from packaging.version import Version

from vllm_compat.core.ranges import Ranges
from vllm_compat.core.results import CellResult, Results


def answers(results: Results) -> list[str]:
    """For each client, the releases that it works with, beside those that it declares."""
    by_client: dict[str, list[CellResult]] = {}
    for cell in results.cells:
        if cell.check == "signature" and cell.has_verdict:
            by_client.setdefault(cell.row, []).append(cell)
    ranges = results.ranges
    return [_answer(client, cells, ranges) for client, cells in by_client.items()]


def _answer(client: str, cells: list[CellResult], ranges: Ranges) -> str:
    working = ranges.write(cell.vllm for cell in cells if cell.status == "pass")
    text = (
        f"{client} fits vLLM {working}." if working else f"{client} fits none of the releases read."
    )
    if declared := cells[0].details.get("declared"):
        broken = [
            cell.vllm for cell in cells if cell.status == "fail" and cell.details.get("is_declared")
        ]
        text += f" It declares vllm{declared}"
        text += f", and within that it breaks on {ranges.write(broken)}." if broken else "."
    return text + _requirement(cells)


def _requirement(cells: list[CellResult]) -> str:
    """Return the sentence that gives the releases that fit as a requirement."""
    cells = sorted(cells, key=lambda cell: Version(cell.vllm))
    fitting = [cell.vllm for cell in cells if cell.status == "pass"]
    if not fitting or not cells[-1].follows:
        return ""
    read = [cell.vllm for cell in cells]
    span = cells[read.index(fitting[0]) : read.index(fitting[-1]) + 1]
    has_gaps = any(new.follows != old.vllm for old, new in itertools.pairwise(span))
    excluded: dict[str, None] = {}
    for version in (cell.vllm for cell in span if cell.status != "pass"):
        series = ".".join(version.split(".")[:2])
        is_whole = not has_gaps and not any(fit.startswith(f"{series}.") for fit in fitting)
        excluded[f",!={series}.*" if is_whole else f",!={version}"] = None
    bounds = f">={fitting[0]},<={fitting[-1]}" if fitting[1:] else f"=={fitting[0]}"
    caveat = ", if the releases between those read fit too" * has_gaps
    return f" As a requirement{caveat}: vllm{bounds}{''.join(excluded)}"
