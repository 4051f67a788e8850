import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from vllm_compat import cli
from vllm_compat.core.settings import Settings
from vllm_compat.run.planning import plan
from vllm_compat.runtime.environments import building


@dataclass
class Triaged:
    status: int
    out: Path

    @property
    def results(self):
        return json.loads((self.out / "results.json").read_text())

    @property
    def triage(self):
        return self.results["triage"]

    @property
    def reply(self):
        return (self.out / "reply.md").read_text(encoding="utf-8")

    @property
    def cells_of_matrix(self):
        return plan([str(self.out / "matrix.toml")], {}, Settings())


@pytest.fixture(scope="session")
def reports():
    return Path(__file__).parent / "reports"


@pytest.fixture
def triage(monkeypatch, tmp_path):
    """Run the command in this process, where it fails the test to ask for an environment."""
    monkeypatch.setattr(building, "use", lambda request, say: pytest.fail(f"It built {request}."))
    monkeypatch.setattr("signal.signal", lambda *arguments: None)

    def run(report, *options):
        if isinstance(report, str) and not report.startswith("http") and report != "-":
            text, report = report, tmp_path / "report.txt"
            report.write_text(text, encoding="utf-8")
        out = tmp_path / "out"
        return Triaged(cli.main(["triage", str(report), *options, "--out", str(out)]), out)

    return run
