"""What every format must say: ranges, partial passes, and cells that stop the run."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_compat.cli import main
from vllm_compat.core.results import CellResult, Results
from vllm_compat.report import github
from vllm_compat.report.reading import read_results

FORMATS = ("results.md", "results.html", "results.junit.xml")


@pytest.fixture
def texts(report, tmp_path, capsys):
    """Render a results folder again, and return the terminal's text and each file's."""

    def render(folder):
        report(folder)
        files = [(tmp_path / "merged" / name).read_text() for name in FORMATS]
        return [capsys.readouterr().out, *files]

    return render


@pytest.mark.parametrize(
    ("releases", "words"),
    [
        (["0.8.4", "0.8.5", "0.10.0"], "0.8.4 to 0.10.0"),
        (["0.5.3", "0.8.5", "0.11.0"], "0.5.3, 0.8.5, 0.11.0"),
    ],
)
def test_a_range_spans_no_release_that_did_not_run(index, texts, releases, words):
    Path("app.py").write_text("from vllm import gone")
    main(["api", "app.py", *(f"--vllm={release}" for release in releases), "--out=out"])
    for text in texts("out"):
        assert words in text
        assert (f"{releases[0]} to " in text) == (" to " in words)


@given(st.sets(st.integers(1, 12)), st.sets(st.integers(1, 12)))
def test_ranges_hold_exactly_the_chosen_releases(chosen, others):
    cells = [
        CellResult("", "load", "pass", "", f"0.{n}", "cpu", follows=f"0.{n - 1}")
        for n in chosen | others
    ]
    written, held = Results(cells=cells).ranges.write(f"0.{n}" for n in chosen), set()
    for part in filter(None, written.split(", ")):
        ends = [int(end.removeprefix("0.")) for end in part.split(" to ")]
        held.update(range(ends[0], ends[-1] + 1))
    assert held == chosen


def test_stored_results_have_ranges_only_where_they_say_what_was_published(root):
    results = read_results(root / "tests/stored/cacb495")
    assert results.ranges.write(results.releases) == "0.5.3, 0.8.3 to 0.8.5"


@pytest.mark.parametrize(
    ("gap", "remark"), [("images", "partial"), ("full-size-load", "miniature only")]
)
def test_a_pass_with_a_gap_is_partial_and_says_why(save, texts, gap, remark):
    gaps = [{"name": gap, "reason": "There was nothing to read."}]
    terminal, markdown, html, junit = texts(save({("m", "0.8.5"): "pass"}, not_covered=gaps))
    assert all(f"pass ({remark})" in text for text in (terminal, markdown, junit))
    assert f'"partial":"{remark}"' in html
    assert all("nothing to read" in text for text in (terminal, markdown, html, junit))
    assert "1 pass (1 partial)" in terminal


@pytest.mark.parametrize("is_old", [False, True])
def test_only_an_old_result_is_a_miniatures_without_a_gap(save, texts, is_old):
    path = save({("m", "0.8.5"): "pass"}, model="m", subject="miniature") / "results.json"
    stored = json.loads(path.read_text())
    if is_old:
        del stored["cells"][0]["not_covered"]
    path.write_text(json.dumps(stored))
    terminal, markdown, _, junit = texts(path)
    assert [("pass (" in text) for text in (terminal, markdown, junit)] == [is_old] * 3
    assert ("pass (miniature only)" in terminal) == is_old


def test_an_unsupported_cells_fix_is_shown_with_its_script(save, texts, tmp_path):
    fix = {"summary": "Use a later release", "verified": True, "script": "repro/a/fix.py"}
    folder = save({("m", "0.8.5"): "unsupported"}, details={"fix": fix})
    (folder / "repro/a").mkdir(parents=True)
    (folder / "repro/a/fix.py").write_text("pass")
    assert all("Use a later release" in text and "fix.py" in text for text in texts(folder))
    assert (tmp_path / "merged/repro/a/fix.py").exists()


@pytest.mark.parametrize(
    ("status", "named", "tag"),
    [("unsupported", True, "failure"), ("untested", True, "error"), ("untested", False, "skipped")],
)
def test_ci_formats_agree_with_the_exit_status(save, status, named, tag):
    folder = save({("m", "0.8.5"): status}, named=named)
    assert ElementTree.parse(folder / "results.junit.xml").find(".//testcase")[0].tag == tag
    assert github.commands_for(read_results(folder)).startswith("::error") == named
