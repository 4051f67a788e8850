"""The pass over releases, with a session that only notes what is on disk when it is asked."""

import json

import pytest

from vllm_compat.cli import main
from vllm_compat.core.results import Outcome
from vllm_compat.inputs import architectures
from vllm_compat.run import selftest
from vllm_compat.run.session import Session
from vllm_compat.runtime.environments import building, storage
from vllm_compat.runtime.environments.environment import Request

pytestmark = pytest.mark.slow


def on_disk():
    return {folder.name.split("-")[1] for folder in storage.folders()}


@pytest.fixture
def judged(index, monkeypatch):
    for name, version in (("transformers", "4.44"), ("setuptools", "77")):
        index.publish(name, version)
    monkeypatch.setattr(architectures, "check_name", lambda *given: None)

    class Noting(Session):
        def _reuse_or_run(self, cell):
            release = cell.environment.vllm
            seen.setdefault(release, set()).update(on_disk())
            return Outcome("error" if release in broken else "pass", "As told."), False

    seen, broken = {}, set()
    monkeypatch.setattr(selftest, "Session", Noting)
    return seen, broken


def test_it_evicts_as_it_goes_but_only_what_it_built(judged):
    seen, _ = judged
    with building.use(Request("0.10.0"), print):
        pass
    assert main(["selftest"]) == 0
    assert list(seen) == ["0.5.3", "0.8.5", "0.10.0", "0.11.0"]
    assert "0.5.3" not in seen["0.8.5"]
    assert on_disk() == {"0.10.0"}


def test_a_second_pass_runs_only_what_did_not_pass(judged, tmp_path):
    seen, broken = judged
    broken.add("0.8.5")
    assert main(["selftest", "--vllm", "<0.10"]) == 3
    seen.clear()
    broken.clear()
    assert main(["selftest", "--vllm", "<0.10", "--out", "again"]) == 0
    assert seen == {"0.8.5": {"0.8.5"}}
    cells = json.loads((tmp_path / "again/results.json").read_text())["cells"]
    assert {cell["vllm"] for cell in cells if cell["reused"]} == {"0.5.3", "0.8.4"}
