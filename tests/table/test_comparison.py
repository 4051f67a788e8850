"""What is said to have changed between two releases."""

import pytest

from vllm_compat.table import comparison, records
from vllm_compat.table.records import FLAG


@pytest.fixture
def table(table):
    """--hoot became --call, and that became --cry.loud. --no-fly is known only where a parser was asked."""
    always = table.releases
    table.names[FLAG] |= {"--call": ["0.3", "0.4"], "--cry": ["0.5"], "--fly": always}
    table.names[FLAG] |= {"--no-fly": ["0.2", "0.5"], "--wings": always}
    table.successors = {"--hoot": "--call", "--call": "--cry.loud"}
    table.parsed = ["0.2", "0.5"]
    table.defaults = {
        "--wings": {"2": ["0.2"], "4": ["0.5"]},
        "--fly": {"false": ["0.2"], "null": ["0.5"]},
    }
    table.models = {"a/owl": records.Listing(("Owl",), "claw")}
    return table


def texts(table, old, new):
    return [[line.text for line in lines] for lines in comparison.between(table, old, new).values()]


def test_an_upgrade(table):
    assert texts(table, "0.2", "0.5") == [
        ["--hoot -> --cry.loud"],
        ["--wings: 2 -> 4"],
        ["Owl (before: ran right). load.crash: </script><b>No head."],
        ["--cry"],
    ]


def test_a_downgrade_names_no_successor(table):
    assert texts(table, "0.5", "0.2")[0] == ["--cry"]


def test_what_was_not_recorded_is_never_said_to_be_unchanged_or_gone(table):
    removed, (defaults,), (verdicts,), _ = texts(table, "0.2", "0.3")
    assert removed == ["Wren", "--hoot -> --call"]
    assert (defaults[:9], verdicts[:9]) == ("Not known", "Not known")


def test_all_of_it_is_saved(table, tmp_path):
    records.save(table, tmp_path / "table.json")
    assert records.load(tmp_path / "table.json") == table


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("v0.2.0 .. latest", ("0.2", "0.5")),
        ("0.1..", ("0.1", "0.5")),
        ("..", None),
        ("../0.2", None),
    ],
)
def test_a_pair_as_people_type_it(table, text, expected):
    assert comparison.releases_in(table, text) == expected
