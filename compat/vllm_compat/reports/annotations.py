"""Findings that have a place in a file, as GitHub Actions workflow commands."""

from __future__ import annotations

from ..results import Results
from .outline import source_findings

COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}


def render(results: Results) -> str:
    return "\n".join(
        f"::{COMMANDS[finding.severity]} file={_property(path)},line={finding.line or 1},"
        f"title={finding.code}::{_data(text)}"
        for finding, path, text in source_findings(results)
    )


def _data(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")
