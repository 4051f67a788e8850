"""Findings that have a place in a file, as SARIF 2.1.0 for code scanning."""

import json
from typing import Any
from urllib.parse import quote

from vllm_compat import __version__
from vllm_compat.core.results import Finding, Results
from .content import source_findings

OPENING = '{\n "version": "2.1.0",\n "runs": [\n  {\n   "tool": {\n    "driver": {\n     "name": "vllm-compat"'


def render(results: Results) -> str:
    located = source_findings(results)
    rules = [{"id": code} for code in sorted({finding.code for finding, _, _ in located})]
    driver = {"name": "vllm-compat", "version": __version__, "rules": rules}
    run = {"tool": {"driver": driver}, "results": [_result(*entry) for entry in located]}
    return json.dumps({"version": "2.1.0", "runs": [run]}, indent=1) + "\n"


def _result(finding: Finding, path: str, text: str) -> dict[str, Any]:
    place = {"artifactLocation": {"uri": quote(path)}, "region": {"startLine": finding.line or 1}}
    return {
        "ruleId": finding.code,
        "level": finding.severity,
        # Square brackets would make a link.
        "message": {"text": text.replace("[", "\\[").replace("]", "\\]")},
        "locations": [{"physicalLocation": place}],
        "partialFingerprints": {"finding/v1": finding.id},
    }
