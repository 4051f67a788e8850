"""The configs of models that people serve get a verdict on the newest release."""

import collections

import published
import pytest


@pytest.mark.thorough
def test_most_have_a_verdict_and_none_an_error(compat, tmp_path, newest):
    assert len(published.write(tmp_path)) == 89
    run = compat("run", "matrix.toml", "--vllm", newest, "--device=cpu", cwd=tmp_path)
    cells = run.results["cells"]
    counts = collections.Counter(cell["status"] for cell in cells)
    assert not counts["error"]
    assert counts["pass"] + counts["fail"] + counts["unsupported"] >= 75
    for cell in cells:
        assert cell["status"] != "pass" or {"arithmetic", "uncompared-run"} & {*cell["covered"]}
        for finding in run.findings(cell, severity="error"):
            run.assert_reproduces(finding)
