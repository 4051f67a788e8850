"""What goes into the table, and what is said of it."""

from dataclasses import replace

import pytest

from vllm_compat.core.errors import HarnessError
from vllm_compat.core.results import CellResult, Finding, Results
from vllm_compat.table import answers, recording, records, verdicts
from vllm_compat.table.search import Match


def test_a_saved_table_is_read_back_whole(table, tmp_path):
    records.save(table, tmp_path / "table.json")
    assert records.load(tmp_path / "table.json") == table


def test_a_range_of_passes_never_spans_a_release_that_was_not_run(table):
    lines = {
        line.label: line.text for line in answers.verdicts(table, Match("architecture", "Owl"))
    }
    assert (lines["ran right"], lines["not run"], lines["failed"]) == ("0.2, 0.4", "0.3", "0.5")
    assert (lines["fix"], lines["warning"]) == ("Pass task.", "Its window is off.")


def cell(check, status, row="arch:Owl", **fields):
    fields = {"model": "arch:Owl", "row": row, "reason": "Why.", **fields}
    return CellResult(f"{check}[{row}]", check, status, vllm="0.2", evidence="cpu", **fields)


def verdict_of(*cells, findings=(), unfinished=()):
    results = Results(cells=list(cells), findings={f.id: f for f in findings})
    results.unfinished = list(unfinished)
    run = verdicts.of_results(results, "2026-01-01").get("0.2")
    return run and run.verdicts["Owl"]


def test_a_pass_says_what_was_skipped():
    gaps = [{"name": "images", "reason": "It has no processor."}]
    verdict = verdict_of(cell("load", "pass", covered=["arithmetic"], not_covered=gaps))
    assert verdict.reason == "Covers the arithmetic; does not cover images."


def test_an_engine_that_only_starts_has_not_run_right():
    assert verdict_of(cell("load", "pass"), cell("pooling", "untested")).status == "untested"
    assert verdict_of(cell("load", "pass"), unfinished=["pooling[arch:Owl]"]) is None


@pytest.mark.parametrize("timed_out", [False, True])
def test_a_crash_is_recorded_without_local_paths_unless_it_was_a_timeout(timed_out):
    texts = {"message": "It stops.", "error": "OSError: /tmp/a-1/model-x/config.json"}
    crash = Finding.of("load.crash", 1, "error", "vllm", details={"timed_out": timed_out}, **texts)
    verdict = verdict_of(cell("load", "fail", findings=[crash.id]), findings=[crash])
    assert (verdict and verdict.reason) == (None if timed_out else "It stops. OSError: config.json")


def test_a_local_path_is_also_taken_out_of_an_address():
    reason = "/tmp/a/model-abcd_123 does not have it. See https://huggingface.co//tmp/a/main"
    verdict = verdict_of(replace(cell("load", "untested"), reason=reason))
    assert verdict.reason == "model does not have it. See https://huggingface.co/main"


def test_our_own_trouble_and_changed_configs_are_not_recorded():
    assert verdict_of(cell("load", "error")) is None
    assert verdict_of(cell("load", "pass", row="arch:Owl (num_labels=1)")) is None


def test_only_newer_series_are_run(table, monkeypatch):
    monkeypatch.setattr(recording.selection, "select", lambda *_: ["0.3", "0.5", "0.6.1", "0.7"])
    assert recording.not_yet_run(table) == ["0.6.1", "0.7"]


def test_a_parser_that_cannot_be_asked_does_not_stop_the_others(table, monkeypatch):
    def record(table, release, context):
        if release == "0.6":
            raise HarnessError("It cannot be installed.")

    table.releases, said = ["0.5", "0.6", "0.7"], []
    monkeypatch.setattr(recording.real_parsers, "record", record)
    assert list(recording.ask_parsers(table, said.append)) == ["0.7"]
    assert "vLLM 0.6: It cannot be installed." in said
