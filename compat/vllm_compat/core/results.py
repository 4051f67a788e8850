"""What a run found: the contents of `results.json`."""

from __future__ import annotations

import dataclasses
import itertools
import os
from dataclasses import dataclass, field
from typing import Any

from packaging.version import Version

from .errors import NoVerdict
from .files import digest
from .ranges import Ranges

SCHEMA = 1
RESULTS_FILE = "results.json"
# The folder of patches. They alone hold the user's lines as they are, since they must apply.
PATCHES = "patches"
# In a script, this begins each of the files that it carries.
PACKED_FILE = "\n#: "
STATUSES = ("pass", "fail", "unsupported", "untested", "error")
SEVERITIES = ("error", "warning", "note")
COVERAGE = {
    "files": "its files",
    "tokens": "the tokens",
    "training-prompt": "the prompt against the trainer's",
    "sampling-defaults": "the sampling defaults",
    "sentence-transformers": "the results against sentence-transformers'",
    "config-keys": "the keys of its config",
    "tensors": "what becomes of each tensor",
    "quantized-kernels": "the quantized kernels",
    "vocabulary": "the tokenizer against the embeddings",
    "requests": "pooling requests",
    "client": "the client",
    "config": "the configuration at its own length",
    "full-size-load": "the load at full size",
    "adapter-load": "the adapter's load at full size",
    "weights-sampled": "samples of the weights",
    "weights": "all the weights",
    "engine-run": "a run of the engine",
    "full-size-build": "the building of its layers at full size",
    "uncompared-run": "a run of the engine without a crash",
    "arithmetic": "the arithmetic",
    "experts": "its choice of experts",
    "long-context": "long contexts",
    "images": "images",
    "audio": "audio",
    "quantization-without-kernels": "its quantization (no quantized kernel ran)",
    "gpu-start": "the start for the named GPU, without its kernels",
    "gpu-memory": "its memory",
    "draft-model": "its draft model",
    "flags": "the server's flags",
    "variables": "its variables",
    "request-fields": "the requests and their fields",
    "chat-template": "the rendered conversations",
    "stopping": "stopping",
    "structured-output": "structured output",
    "adapters": "its adapters",
    "embedding-size": "the size of an embedding",
    "against-prompts": "the prompts against the other server's",
    "against-numbers": "the numbers against the other server's",
    "your-requests": "your requests",
    "tool-calls": "tool calls",
    "reasoning": "reasoning",
}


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
        """Make a finding whose id comes from `cause`, so that equal causes become one finding."""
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
    covered: list[str] = field(default_factory=list)
    not_covered: list[dict[str, str]] = field(default_factory=list)

    @classmethod
    def of(cls, stop: NoVerdict) -> Outcome:
        return cls(stop.status, str(stop), details={"blame": stop.rule} if stop.rule else {})

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def timed_out(self) -> bool:
        return any(finding.details.get("timed_out") for finding in self.findings)

    @property
    def has_its_files(self) -> bool:
        """Whether every file to copy is there. A kept verdict may outlive its model's folder."""
        return all(map(os.path.exists, self.copies.values()))

    def add_gap(self, name: str, reason: str) -> None:
        """Record that something applies and was not checked, which makes a pass partial."""
        if (gap := {"name": name, "reason": reason}) not in self.not_covered:
            self.not_covered.append(gap)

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
    adapter: str | None = None
    # What was checked: some of `COVERAGE`.
    covered: list[str] = field(default_factory=list)
    for_gpu: str | None = None
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    deployment: str | None = None
    # One {"name", "reason"} for each thing that applies and was not checked.
    not_covered: list[dict[str, str]] = field(default_factory=list)
    # Whether the user named both its subject and its release, with no pattern or range.
    named: bool = False
    untested_allowed: bool = False
    # The release that was published before this one, where that is known.
    follows: str | None = None

    @property
    def exit_status(self) -> int:
        """What this cell alone makes of the run: 0, 1 for a failure, or 3 for a missing verdict."""
        if self.status == "fail" or (self.status == "unsupported" and self.named):
            return 0 if self.as_expected else 1
        is_missed = self.status == "untested" and self.named and not self.untested_allowed
        return 3 if is_missed or self.status == "error" else 0

    @property
    def has_verdict(self) -> bool:
        return self.status in ("pass", "fail")

    @property
    def unmet_expectations(self) -> list[dict[str, Any]]:
        return [
            expected for expected in self.expected if self.has_verdict and not expected["found"]
        ]


@dataclass
class Shard:
    plan: str  # Equal for the shards of one matrix.
    index: int
    count: int
    cells: dict[str, int]  # Each cell's place in the whole matrix, by id.


@dataclass
class Results:
    environments: list[dict[str, Any]] = field(default_factory=list)
    cells: list[CellResult] = field(default_factory=list)
    findings: dict[str, Finding] = field(default_factory=dict)
    triage: dict[str, Any] | None = None
    shards: list[Shard] = field(default_factory=list)
    # True in the run of one shard, which does not answer for the others.
    is_partial: bool = False
    # The ids of the cells that the run had yet to judge.
    unfinished: list[str] = field(default_factory=list)
    upgrade: dict[str, Any] | None = None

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
    def ranges(self) -> Ranges:
        """The writer of ranges for these results. No range spans a release that did not run."""
        published = {(cell.follows, cell.vllm) for cell in self.cells}
        return Ranges({pair for pair in itertools.pairwise(self.releases) if pair in published})

    @property
    def gaps(self) -> list[str]:
        """A sentence for each run or shard that is missing or unfinished."""
        shards = [] if self.is_partial else self.shards
        left = set(self.unfinished).difference(*(shard.cells for shard in shards))
        gaps = [f"The run did not finish {len(left)} of its cells."] if left else []
        present = {cell.id for cell in self.cells}
        for plan, count in dict.fromkeys((shard.plan, shard.count) for shard in shards):
            by_index = {s.index: s for s in shards if (s.plan, s.count) == (plan, count)}
            for index in range(1, count + 1):
                if index not in by_index:
                    gaps.append(f"Shard {index}/{count} is missing.")
                elif lacking := len(by_index[index].cells.keys() - present):
                    gaps.append(f"Shard {index}/{count} did not finish {lacking} of its cells.")
        if gaps and len({shard.plan for shard in shards}) > 1:
            gaps.append("The shards come from matrices with different cells.")
        return list(dict.fromkeys(gaps))

    @property
    def exit_status(self) -> int:
        statuses = {cell.exit_status for cell in self.cells}
        if 1 in statuses:
            return 1
        if self.is_partial and not (self.cells or any(shard.cells for shard in self.shards)):
            return 0  # There were more shards than work.
        is_empty = all(c.status == "untested" and not c.untested_allowed for c in self.cells)
        return 3 if 3 in statuses or self.gaps or is_empty else 0

    def as_json(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "environments": self.environments,
            "cells": [vars(cell) for cell in self.cells],
            "findings": [vars(finding) for finding in self.findings.values()],
            **({"triage": self.triage} if self.triage else {}),
            **({"upgrade": self.upgrade} if self.upgrade else {}),
            **({"shards": [vars(shard) for shard in self.shards]} if self.shards else {}),
            **({"unfinished": self.unfinished} if self.unfinished else {}),
        }
