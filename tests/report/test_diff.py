import dataclasses

import pytest

from vllm_compat.cli import main


@pytest.mark.parametrize(
    ("old", "new", "status", "heading"),
    [
        ("pass", "KeyError", 1, "Newly broken"),
        ("untested", "KeyError", 1, "Newly broken"),
        (None, "KeyError", 1, "Newly broken"),
        ("KeyError", "TypeError", 1, "Newly broken"),
        ("KeyError", "KeyError", 0, "Nothing"),
        (None, "pass", 0, "Nothing"),
        ("KeyError", "pass", 0, "Fixed"),
        ("KeyError", "error", 0, "No longer tested"),
        ("KeyError", None, 0, "No longer tested"),
        ("pass", "unsupported", 1, "No longer tested"),
        ("pass", "untested", 1, "No longer tested"),
        ("pass", "error", 1, "No longer tested"),
        ("untested", "error", 0, "Nothing"),
        ("pass", None, 1, "No longer tested"),
    ],
)
def test_each_change_has_its_heading(save, crash, capsys, old, new, status, heading):
    def run(value):
        return str(
            save({("m", "0.8.5"): crash(value) if "Error" in value else value} if value else {})
        )

    assert main(["diff", run(old), run(new)]) == status
    assert capsys.readouterr().out.startswith(heading)


@pytest.mark.parametrize("is_refused", [False, True])
def test_what_the_matrix_expects_is_not_new(save, crash, is_refused):
    new = save({("m", "0.8.5"): "unsupported" if is_refused else crash()}, as_expected=True)
    assert main(["diff", str(save({("m", "0.8.5"): "pass"})), str(new)]) == 0


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"id": "load.crash-other", "message": "Said anew.", "error": "KeyError: anew"}, 0),
        ({"line": 9}, 0),
        ({"error": None}, 0),
        ({"code": "load.wrong-result"}, 1),
        ({"name": "lm_head"}, 1),
        ({"file": "vllm/other.py"}, 1),
    ],
)
def test_findings_are_matched_by_code_name_and_file(save, crash, change, status):
    (finding,) = crash(name="score", file="vllm/loader.py", line=3)
    runs = (save({("m", "0.8.5"): [f]}) for f in (finding, dataclasses.replace(finding, **change)))
    assert main(["diff", *map(str, runs)]) == status
