import pytest

from vllm_compat.checks.serve.carrying import fail_if_refused
from vllm_compat.core.errors import Unsupported, Untested
from vllm_compat.core.results import Outcome
from vllm_compat.inputs.deployments.reading import deployments_in
from vllm_compat.inputs.deployments.words import Source
from vllm_compat.matrix.cells import Cell
from vllm_compat.runtime.environments.environment import Request


@pytest.fixture
def deployments(tmp_path):
    return deployments_in(Source("a.sh", "vllm serve a\nvllm serve b\n", tmp_path), "a.sh")


def judged(deployment, stop):
    outcome = Outcome.of(stop)
    fail_if_refused(Cell("load", Request("0.8.5"), deployment=deployment), outcome)
    return outcome


def test_a_refused_engine_fails_its_server_at_its_line(deployments):
    outcome = judged(deployments[1], Unsupported("No."))
    assert (outcome.status, [(f.file, f.line) for f in outcome.findings]) == ("fail", [("a.sh", 2)])
    assert judged(deployments[1], Untested("No.")).status == "untested"
    assert judged(None, Unsupported("No.")).status == "unsupported"


def test_rewording_a_refusal_keeps_its_id(deployments):
    first, reworded, other = (
        judged(deployments[number], Unsupported(words)).findings[0].id
        for number, words in [(0, "It lacks this."), (0, "This is missing."), (1, "It lacks this.")]
    )
    assert first == reworded != other
