import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from vllm_compat.cli import main
from vllm_compat.core.results import Shard

FORMAT_1 = Path(__file__).parents[1] / "stored/format-1.json"


def shard(index, *rows):
    return [Shard("plan", index, 2, {f"load[{row}, vllm 0.8.5]": "abc".index(row) for row in rows})]


def test_shards_merge_in_the_matrixs_order_with_their_reproductions(save, crash, report, tmp_path):
    first = save({("a", "0.8.5"): crash(), ("c", "0.8.5"): "pass"}, shard(1, "a", "c"))
    second = save({("b", "0.8.5"): crash()}, shard(2, "b"))
    status, merged = report(second, first / "results.json")
    assert (status, [cell["row"] for cell in merged["cells"]]) == (1, ["a", "b", "c"])
    (finding,) = merged["findings"]
    assert (tmp_path / "merged" / finding["repro"]).exists()


@pytest.mark.parametrize(
    ("second", "words"),
    [(None, "Shard 2/2 is missing"), (("b", "c"), "Shard 2/2 did not finish 1 of its cells")],
)
def test_what_is_missing_is_said_and_is_not_green(save, report, capsys, tmp_path, second, words):
    folders = [save({("a", "0.8.5"): "pass"}, shard(1, "a"))]
    folders += [save({("b", "0.8.5"): "pass"}, shard(2, *second))] if second else []
    assert report(*folders)[0] == 3
    assert words in capsys.readouterr().out
    assert words in (tmp_path / "merged/results.junit.xml").read_text()
    assert (
        report(
            tmp_path / "merged",
            save({("b", "0.8.5"): "pass", ("c", "0.8.5"): "pass"}, shard(2, "b", "c")),
        )[0]
        == 0
    )


def test_a_rerun_replaces_a_verdict_and_a_skip_does_not(save, crash, report):
    runs = [save({("a", "0.8.5"): value}) for value in (crash(), "pass", "untested")]
    status, merged = report(*runs)
    assert (status, [cell["status"] for cell in merged["cells"]], merged["findings"]) == (
        0,
        ["pass"],
        [],
    )


def test_a_pass_on_the_cpu_does_not_hide_a_failure_on_a_gpu(save, crash, report):
    status, merged = report(
        save({("a", "0.8.5"): crash()}, evidence="gpu"), save({("a", "0.8.5"): "pass"})
    )
    assert (status, [cell["row"] for cell in merged["cells"]]) == (1, ["a, on a GPU", "a"])


def test_no_file_from_outside_the_results_is_copied(save, crash, report, tmp_path):
    folder = save(
        {("a", "0.8.5"): crash(repro="repro/../../secret/x.py"), ("b", "0.8.5"): crash("E")}
    )
    (folder.parent / "secret").mkdir(exist_ok=True)
    (folder.parent / "secret/x.py").write_text("private")
    (script,) = folder.glob("repro/*/repro.py")
    script.with_name("link.py").symlink_to(folder.parent / "secret/x.py")
    report(folder)
    assert not any("private" in f.read_text() for f in tmp_path.rglob("*") if f.is_file())


def test_the_first_format_opens_whole(report):
    stored = json.loads(FORMAT_1.read_text())
    merged = report(FORMAT_1)[1]
    assert {**merged, "cells": None} == {**stored, "cells": None}
    for old, new in zip(stored["cells"], merged["cells"], strict=True):
        assert old.items() <= new.items()


def test_the_fields_of_the_interface_are_enough(report, tmp_path):
    cell = {
        "id": "x",
        "model": "m",
        "vllm": "0.8.5",
        "check": "load",
        "status": "pass",
        "evidence": "cpu",
    }
    environment = {"vllm": "0.8.5", "python": "python", "packages": {}}
    data = {"schema": 1, "environments": [environment], "cells": [cell], "findings": []}
    (tmp_path / "bare.json").write_text(json.dumps(data))
    status, merged = report(tmp_path / "bare.json")
    assert (status, merged["cells"][0]["row"]) == (0, "m")


@pytest.mark.parametrize(
    ("text", "words"),
    [("{", "not valid JSON"), ("[]", "must be object"), ('{"schema": 2}', "newer vllm-compat")],
)
def test_what_is_not_a_results_file_is_refused(report, tmp_path, capsys, text, words):
    (tmp_path / "bad.json").write_text(text)
    assert report(tmp_path / "bad.json") == (2, None)
    assert words in capsys.readouterr().err


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_a_damaged_file_gives_a_report_or_a_clear_error(tmp_path, data):
    place = stored = json.loads(FORMAT_1.read_text())
    while True:
        key = data.draw(
            st.sampled_from(list(place) if isinstance(place, dict) else range(len(place)))
        )
        if (
            not (place[key] and isinstance(place[key], dict | list))
            or data.draw(st.integers(0, 4)) == 0
        ):
            break
        place = place[key]
    place[key] = data.draw(st.sampled_from([None, 1, "x\0", [], {}, [1], {"a": 1}, "\ud800"]))
    (tmp_path / "damaged.json").write_text(json.dumps(stored))
    assert main(
        ["report", str(tmp_path / "damaged.json"), "--out", str(tmp_path / "out")]
    ) in range(4)
