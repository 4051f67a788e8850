import re
from xml.etree import ElementTree

import pytest

from vllm_compat.report import github
from vllm_compat.report.reading import read_results

HOSTILE = "::error::<b>|`x` @name ##[error]]]>\n::warning::\x1b[2J\0"


def test_junit_has_one_case_a_cell(save, crash):
    values = ("pass", crash(), "error", "untested", "unsupported")
    folder = save({(f"m{number}", "0.8.5"): value for number, value in enumerate(values)})
    root = ElementTree.parse(folder / "results.junit.xml").getroot()
    assert [root.get(name) for name in ("tests", "failures", "errors", "skipped")] == [
        "5",
        "1",
        "1",
        "2",
    ]
    assert "KeyError: 'score'" in root.find(".//failure").text


def test_an_expected_failure_fails_no_junit_case(save, crash):
    folder = save({("m", "0.8.5"): crash()}, as_expected=True)
    assert ElementTree.parse(folder / "results.junit.xml").getroot().get("failures") == "0"


def test_a_job_gets_one_annotation_a_cause_and_no_command_of_the_users(
    save, crash, report, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    cause = crash(HOSTILE, message=HOSTILE, repro="repro/a)[b](c/repro.py")
    report(save({(HOSTILE, "0.8.5"): cause, (HOSTILE, "0.9.2"): cause}))
    printed = capsys.readouterr().out
    (command,) = re.findall(r"(?m)^\s*::.*", printed)
    assert command.startswith("::error title=load.crash::")
    assert "##[" not in printed
    for text in (
        (tmp_path / "summary.md").read_text(),
        (tmp_path / "merged/results.md").read_text(),
    ):
        assert not re.search(r"<b>|(?<!\\)`|@name|[^\\ \n]\||[^\\]\]\(c|[\x1b\0]", text)
    case = ElementTree.parse(tmp_path / "merged/results.junit.xml").find(".//testcase")
    assert "<b>|`x` @name" in case.get("name")


@pytest.mark.parametrize("used", [0, 2**20 - 2000, 2**20 - 1])
def test_the_summary_stays_under_its_limit_and_keeps_the_findings(
    save, crash, tmp_path, monkeypatch, used
):
    table = {(f"{'m' * 600}{number}", "0.8.5"): "pass" for number in range(2000)}
    results = read_results(save({**table, ("bad", "0.8.5"): crash()}))
    (tmp_path / "summary.md").write_text("x" * used)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    github.publish(results)
    assert (tmp_path / "summary.md").stat().st_size < 2**20
    assert ("KeyError" in (tmp_path / "summary.md").read_text()) == (used < 2**20 - 1)
