"""The report as one page that needs no network. `page/` has its markup, style and script."""

import base64
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import Any

import tomli

from vllm_compat.core.ranges import Ranges
from vllm_compat.core.results import SEVERITIES, CellResult, Finding, Results
from . import clients, content, upgrades
from .downloads import Downloads

OPENING = "<!doctype html>\n<!-- vllm-compat -->"
PAGE = Path(__file__).with_name("page")
TERMS = Path(__file__).with_name("terms.toml")


def render(results: Results, downloads: Downloads) -> str:
    return page(PAGE, {**_data(results, downloads), "parts": list(downloads.parts)})


def page(folder: Path, shown: dict[str, Any], scripts: Sequence[str] = ()) -> str:
    """Join a folder's page.html, page.css, further scripts and page.js with their data."""
    style = "".join(file.read_text("utf-8") for file in (PAGE / "base.css", folder / "page.css"))
    files = PAGE / "shared.js", *(folder / name for name in (*scripts, "page.js"))
    script = "\n".join(file.read_text("utf-8") for file in files)
    shown = {**shown, "terms": tomli.loads(TERMS.read_text("utf-8"))["explained"]}
    # Users' text exists only in this data, and the script shows it only as text.
    data = json.dumps(shown, separators=(",", ":")).replace("<", "\\u003c")
    return Template((folder / "page.html").read_text("utf-8")).substitute(
        style=style, script=script, data=data, style_hash=_hash(style), script_hash=_hash(script)
    )


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _data(results: Results, downloads: Downloads) -> dict[str, Any]:
    ranges = results.ranges
    rows: dict[tuple[str, str], list[CellResult]] = {}
    for cell in results.cells:
        rows.setdefault((cell.row, cell.check), []).append(cell)
    first = {name: place for place, name in enumerate(dict.fromkeys(name for name, _ in rows))}
    # A model's checks stay together.
    rows = dict(sorted(rows.items(), key=lambda row: first[row[0][0]]))
    findings = sorted(results.findings.values(), key=lambda f: SEVERITIES.index(f.severity))
    return {
        "tally": content.tally(results),
        "answers": [*upgrades.answers(results)] or clients.answers(results),
        "problems": [*(f"Incomplete: {gap}" for gap in results.gaps), *content.gate_lines(results)],
        "releases": results.releases,
        "rows": [
            {
                "name": name,
                "check": check,
                "ranges": _ranges(cells, ranges),
                "cells": [_cell(cell, downloads) for cell in cells],
            }
            for (name, check), cells in rows.items()
        ],
        "findings": [_finding(finding, ranges, downloads) for finding in findings],
        "pins": content.pins(results),
    }


def _ranges(cells: list[CellResult], ranges: Ranges) -> list[str]:
    releases: dict[str, list[str]] = {"works": [], "works in part": [], "fails": []}
    for cell in cells:
        if cell.status == "pass":
            releases["works in part" if cell.not_covered else "works"].append(cell.vllm)
        elif cell.status == "fail":
            releases["fails"].append(cell.vllm)
    said = [f"{verb} {ranges.write(some)}" for verb, some in releases.items() if some]
    return said or ["no verdict"]


def _cell(cell: CellResult, downloads: Downloads) -> dict[str, Any]:
    evidence = {"gpu": "run on a GPU", "cpu": "run on the CPU", "source": "read, not run"}
    evidence["server"] = "asked of a running server"
    facts = {
        "Evidence": evidence.get(cell.evidence) if cell.has_verdict else None,
        "Card": cell.details.get("gpu"),
        "Weights": cell.subject,
        "Covered": content.coverage(cell),
        "Not covered": "\n".join(content.gap_lines(cell)),
        "transformers": cell.transformers,
        "Options": cell.options and json.dumps(cell.options, ensure_ascii=False),
        "Expected": "; ".join(entry["reason"] for entry in cell.expected if entry["found"]),
        "Notes": "; ".join(cell.details.get("notes", ())),
        **{name.capitalize(): text for name, text in content.move_facts(cell).items()},
        "Time": "reused from an earlier run" if cell.reused else f"{cell.seconds:.1f} s",
    }
    return {
        "id": cell.id,
        "vllm": cell.vllm,
        "status": cell.status,
        "expected": cell.as_expected,
        "partial": content.partial_remark([cell]),
        "reason": cell.reason,
        "fix": _fix(cell.details.get("fix"), downloads),
        "findings": cell.findings,
        "facts": {name: text for name, text in facts.items() if text},
    }


def _fix(fix: dict[str, Any] | None, downloads: Downloads) -> dict[str, Any] | None:
    return {**fix, "script": downloads.offer(fix.get("script"))} if fix else None


def _finding(finding: Finding, ranges: Ranges, downloads: Downloads) -> dict[str, Any]:
    request = finding.details.get("request")
    frames, reply = finding.details.get("frames", ()), finding.details.get("reply")
    return {
        **{
            name: getattr(finding, name)
            for name in ("id", "code", "severity", "layer", "message", "error")
        },
        "place": content.place(finding),
        "releases": ranges.write(finding.vllm),
        "input": request and json.dumps(request, ensure_ascii=False, indent=1),
        "written": finding.details.get("written"),
        "reply": reply and json.dumps(reply, ensure_ascii=False, indent=1),
        "diff": finding.details.get("diff"),
        "frames": "\n".join(f"{f['file']}:{f.get('line')} in {f['function']}" for f in frames),
        "fix": _fix(finding.fix, downloads),
        "repro": downloads.offer(finding.repro),
    }
