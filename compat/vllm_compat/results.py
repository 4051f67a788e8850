"""What a run found: the contents of `results.json`."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from packaging.version import Version

from .files import digest

SCHEMA = 1
STATUSES = ("pass", "fail", "unsupported", "untested", "error")
SEVERITIES = ("error", "warning", "note")
CODES = (
    "load.crash",
    "load.wrong-result",
    "pooling.crash",
    "pooling.wrong-result",
    "signature.attribute",
    "signature.call",
    "signature.import",
    "signature.override",
    "template.conflict",
    "template.crash",
    "template.doubled-bos",
    "template.garbled",
    "template.lost",
    "template.missing",
    "template.no-stop",
    "template.refused",
    "template.runaway",
    "template.unknown-marker",
)


@dataclass
class Finding:
    id: str
    code: str
    severity: str
    layer: str
    message: str
    error: str | None = None
    name: str | None = None
    file: str | None = None
    line: int | None = None
    vllm: list[str] = field(default_factory=list)
    repro: str | None = None
    fix: dict[str, Any] | None = None
    # Further evidence, such as the smallest failing conversation.
    details: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, code: str, cause: object, severity: str, layer: str, **rest: Any) -> Finding:
        """Findings with equal causes get one id, and so become one finding."""
        return cls(f"{code}-{digest(cause, severity, layer)[:8]}", code, severity, layer, **rest)


@dataclass
class Outcome:
    """What a check says of one cell."""

    status: str
    reason: str
    findings: list[Finding] = field(default_factory=list)
    # What the findings' reproductions consist of, by path under the output folder.
    files: dict[str, str] = field(default_factory=dict)
    copies: dict[str, str] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)

    def add(self, finding: Finding) -> None:
        if any(finding.id == known.id for known in self.findings):
            return
        self.findings.append(finding)
        if finding.severity == "error" and self.status != "fail":
            self.status, self.reason = "fail", finding.message

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Outcome:
        return cls(**{**data, "findings": [Finding(**finding) for finding in data["findings"]]})


@dataclass
class CellResult:
    id: str
    check: str
    status: str
    reason: str
    vllm: str
    evidence: str
    model: str | None = None
    name: str | None = None
    subject: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    transformers: str | None = None
    template: str | None = None
    via: str | None = None
    client: str | None = None
    # The cell's line in a table whose columns are releases.
    row: str = ""
    seconds: float = 0
    reused: bool = False
    findings: list[str] = field(default_factory=list)
    # One {"code", "reason", "found"} for each failure that the matrix expects here.
    expected: list[dict[str, Any]] = field(default_factory=list)
    as_expected: bool = False
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def unmet_expectations(self) -> list[dict[str, Any]]:
        judged = self.status in ("pass", "fail")
        return [expected for expected in self.expected if judged and not expected["found"]]


@dataclass
class Results:
    environments: list[dict[str, Any]] = field(default_factory=list)
    cells: list[CellResult] = field(default_factory=list)
    findings: dict[str, Finding] = field(default_factory=dict)
    triage: dict[str, Any] | None = None

    def add(self, cell: CellResult, findings: list[Finding]) -> None:
        self.cells.append(cell)
        for finding in findings:
            known = self.findings.setdefault(finding.id, dataclasses.replace(finding, vllm=[]))
            known.fix = known.fix or finding.fix
            if cell.vllm not in known.vllm:
                known.vllm = sorted([*known.vllm, cell.vllm], key=Version)

    @property
    def releases(self) -> list[str]:
        return sorted({cell.vllm for cell in self.cells}, key=Version)

    @property
    def exit_status(self) -> int:
        if any(cell.status == "fail" and not cell.as_expected for cell in self.cells):
            return 1
        statuses = {cell.status for cell in self.cells}
        return 3 if "error" in statuses or statuses <= {"untested"} else 0

    def as_json(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "environments": self.environments,
            "cells": [vars(cell) for cell in self.cells],
            "findings": [vars(finding) for finding in self.findings.values()],
            **({"triage": self.triage} if self.triage else {}),
        }
