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
        ("pass", "unsupported", 0, "No longer tested"),
        ("pass", None, 0, "No longer tested"),
    ],
)
def test_each_change_has_its_heading(save, crash, capsys, old, new, status, heading):
    def run(value):
        return str(
            save({("m", "0.8.5"): crash(value) if "Error" in value else value} if value else {})
        )

    assert main(["diff", run(old), run(new)]) == status
    assert capsys.readouterr().out.startswith(heading)


def test_a_failure_that_the_matrix_expects_is_not_new(save, crash):
    old, new = save({("m", "0.8.5"): "pass"}), save({("m", "0.8.5"): crash()}, as_expected=True)
    assert main(["diff", str(old), str(new)]) == 0
