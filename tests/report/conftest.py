import json

import pytest

from vllm_compat.cli import main
from vllm_compat.core.results import CellResult, Finding, Results
from vllm_compat.report.folder import ResultsFolder


@pytest.fixture(scope="session")
def save(tmp_path_factory):
    """Write a results folder from {(row, release): status or findings}."""

    def write(table, shards=(), reason="Why.", **fields):
        results, files = Results(shards=list(shards)), {}
        for (row, release), value in table.items():
            findings = [] if isinstance(value, str) else value
            status = value if isinstance(value, str) else "fail"
            given = {"evidence": "cpu", "row": row, "findings": [f.id for f in findings], **fields}
            results.add(
                CellResult(
                    f"load[{row}, vllm {release}]", "load", status, reason, release, **given
                ),
                findings,
            )
            files.update(
                {f.repro: f"# {f.id}" for f in findings if f.repro and ".." not in f.repro}
            )
        folder = tmp_path_factory.mktemp("results")
        ResultsFolder(folder).write(results, files, {})
        return folder

    return write


@pytest.fixture(scope="session")
def crash():
    def make(error="KeyError: 'score'", **fields):
        fields = {"message": "The engine does not start.", **fields}
        finding = Finding.of("load.crash", error, "error", "vllm", error=error, **fields)
        finding.repro = finding.repro or f"repro/{finding.id}/repro.py"
        return [finding]

    return make


@pytest.fixture
def report(tmp_path):
    """Run `report`, and return its status and results."""

    def run(*folders):
        status = main(["report", *map(str, folders), "--out", str(tmp_path / "merged")])
        path = tmp_path / "merged/results.json"
        return status, json.loads(path.read_text()) if path.exists() else None

    return run
