import pytest

from vllm_compat.table.records import ARCHITECTURE, FLAG, Run, Table, Verdict


@pytest.fixture
def table():
    """Owl came in 0.2, ran right on 0.2 and 0.4, was not run on 0.3, and fails on 0.5."""
    made = Table("2026-01-02", ["0.1", "0.2", "0.3", "0.4", "0.5"])
    made.names[ARCHITECTURE] = {"Owl": ["0.2", "0.3", "0.4", "0.5"], "Wren": ["0.2", "0.5"]}
    made.names[FLAG] = {"--hoot": ["0.1", "0.2"]}
    right = Verdict("pass", "Covers the arithmetic.", warnings=("Its window is off.",))
    wrong = Verdict("fail", "</script><b>No head.", "load.crash", "Pass task.", "--task x", True)
    owls = {"0.2": right, "0.4": right, "0.5": wrong}
    made.runs = {
        v: Run("2026-01-01", "cpu", "5.0", {"Owl": verdict}) for v, verdict in owls.items()
    }
    made.runs["0.5"].verdicts["Wren"] = Verdict("untested", "It needs a processor.")
    return made
