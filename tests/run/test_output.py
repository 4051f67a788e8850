import ast
import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_compat.checks.script import Script, literal
from vllm_compat.core.errors import UsageError
from vllm_compat.core.results import CellResult, Finding, Outcome, Results
from vllm_compat.report import github, markdown, sarif, terminal
from vllm_compat.run.output import Output
from vllm_compat.run.session import Judged

HOSTILE = "<b>|`x` @name\n::error::\x1b[2J"


def cell(status, vllm="0.8.5", **more):
    return CellResult(f"load[{vllm}]", "load", status, "why", vllm, "cpu", **{"row": "m", **more})


@pytest.mark.parametrize(
    ("cells", "status"),
    [
        ([cell("pass"), cell("untested"), cell("unsupported")], 0),
        ([cell("fail", as_expected=True)], 0),
        ([cell("fail"), cell("error")], 1),
        ([cell("pass"), cell("error")], 3),
        ([cell("untested")], 3),
        ([cell("untested", untested_allowed=True)], 0),
        ([cell("pass"), cell("untested", named=True)], 3),
        ([cell("pass"), cell("untested", named=True, untested_allowed=True)], 0),
        ([cell("error", untested_allowed=True)], 3),
        ([cell("unsupported", named=True, untested_allowed=True), cell("error")], 1),
        ([cell("unsupported", named=True, as_expected=True)], 0),
        ([], 3),
    ],
)
def test_exit_status(cells, status):
    assert Results(cells=cells).exit_status == status


@pytest.mark.parametrize(("status", "is_reported"), [("pass", True), ("untested", False)])
def test_an_expected_failure_that_passes_is_reported(tmp_path, status, is_reported):
    expected = [{"code": "load.crash", "reason": "old bug", "found": False}]
    text = terminal.render(Results(cells=[cell(status, expected=expected)]), tmp_path)
    assert ("no longer gives load.crash (old bug)" in text) == is_reported


def test_cells_are_saved_as_they_finish_and_in_plan_order(tmp_path):
    output = Output(tmp_path)
    finding = Finding.of("load.crash", "cause", "error", "vllm", message="Broken.")
    for position, vllm in ((1, "0.10.0"), (0, "0.9.0")):
        outcome = Outcome("fail", "", [finding], {"repro/a.py": vllm})
        output.add(position, Judged(cell("fail", vllm, findings=[finding.id]), outcome, None))
        assert json.loads((tmp_path / "results.json").read_text())["cells"]
    (merged,) = output.save().findings.values()
    assert (merged.vllm, (tmp_path / "repro/a.py").read_text()) == (["0.9.0", "0.10.0"], "0.9.0")
    Output(tmp_path)


def test_a_quick_cell_is_saved_without_waiting_for_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_compat.run.output.SAVING_SHARE", 0.5)
    output = Output(tmp_path)
    for position, vllm in enumerate(("0.9.0", "0.10.0")):
        output.add(position, Judged(cell("pass", vllm), Outcome("pass", ""), None))
    for timer in threading.enumerate():
        if isinstance(timer, threading.Timer):
            timer.join()
    assert len(json.loads((tmp_path / "results.json").read_text())["cells"]) == 2


def test_a_token_in_a_models_files_reaches_no_report_and_no_reproduction(tmp_path):
    token = "hf_" + "Ab1" * 12
    (tmp_path / "config.json").write_text(json.dumps({"token": token, "note": "你好"}))
    finding = Finding.of(
        "load.crash", 1, "error", "vllm", message=f"Bad:\n{token}", repro="repro/a/repro.py"
    )
    copies = {"repro/a/config.json": str(tmp_path / "config.json")}
    outcome = Outcome("fail", "", [finding], {finding.repro: f"x = {token!r}"}, copies)
    output = Output(tmp_path / "out")
    output.add(0, Judged(cell("fail", findings=[finding.id]), outcome, None))
    texts = [path.read_text() for path in output.folder.rglob("*.*")]
    assert not any(token in text for text in [*texts, terminal.render(output.save(), tmp_path)])
    copy = json.loads((output.folder / "repro/a/config.json").read_text())
    assert copy == {"token": "[hidden]", "note": "你好"}


def test_somebody_elses_results_file_is_left_alone(tmp_path):
    (tmp_path / "results.json").write_text("[1]")
    with pytest.raises(UsageError, match="not written by vllm-compat"):
        Output(tmp_path)


def test_users_text_stays_text(tmp_path):
    results = Results()
    finding = Finding.of(
        "signature.call", 1, "error", "client", message=HOSTILE, file="a,b.py", line=3
    )
    failed = cell("fail", row=HOSTILE, client="c", findings=[finding.id], details={"root": "src"})
    failed.check, failed.evidence = "signature", "source"
    results.add(failed, [finding])
    assert not any(
        raw in markdown.render(results) for raw in ("<b>", "`x`", "@name", "\x1b", "\n::")
    )
    assert not any(raw in terminal.render(results, tmp_path) for raw in ("\x1b", "\n::"))
    (command,) = github.commands_for(results).splitlines()
    assert command.startswith("::error file=src/a%2Cb.py,line=3,")
    (result,) = json.loads(sarif.render(results))["runs"][0]["results"]
    assert result["locations"][0]["physicalLocation"]["region"] == {"startLine": 3}
    assert sarif.render(results).startswith(sarif.OPENING)


SCALARS = st.none() | st.booleans() | st.integers() | st.text() | st.just("a long line\n" * 30)


@given(
    st.recursive(
        SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8
    ),
    st.text(),
)
def test_scripts_hold_data_and_titles_inertly(value, title):
    outcome = Outcome("fail", "")
    path = Script([], f"x = {literal(value)}\n").write("repro/a", "repro", title, outcome)
    (statement,) = ast.parse(outcome.files[path]).body
    assert ast.literal_eval(statement.value) == value
