"""Which releases have a name."""

import functools

import pytest
from packaging.version import Version

from vllm_compat.inputs import architectures, history, parsers, server_options
from vllm_compat.table import records

RELEASES = [f"0.{minor}.{patch}" for minor in range(10) for patch in range(3)]


@pytest.fixture
def made_up(monkeypatch):
    """Return the history of a name that these releases have, and the releases that get read."""
    monkeypatch.setattr(history, "searched", lambda project: RELEASES)

    def make(*having):
        read = []

        def has(release, name):
            read.append(release)
            return release in having

        return history.releases_with("--owl", has), read

    return make


def test_a_name_that_only_the_middle_of_a_series_has_is_found(made_up):
    having, _ = made_up("0.4.1")
    assert (having.first_after(None), having.last_before("0.9.0")) == ("0.4.1", "0.4.1")
    assert (having.first_after("0.4.1"), having.last_before("0.4.1")) == (None, None)


def test_a_name_that_goes_and_comes_back(made_up):
    having, _ = made_up("0.1.0", "0.1.1", "0.1.2", "0.9.1", "0.9.2")
    assert having.ranges == "0.1.0 to 0.1.2, 0.9.1, 0.9.2"
    assert (having.stays_from("0.1.0"), having.stays_from("0.9.1")) == (False, True)
    assert having.gone_after("0.1.0") is None


def test_a_near_answer_reads_few_releases_and_each_once(made_up):
    having, read = made_up("0.8.2")
    assert having.last_before("0.9.0") == "0.8.2"
    assert len(read) == history.READERS
    assert having.gone_after("0.1.0") == "0.9.0"
    assert sorted(read) == RELEASES


@pytest.mark.parametrize(
    ("kind", "name", "has"),
    [
        (records.FLAG, "--enable-reasoning", server_options.has),
        (records.FLAG, "--headless", server_options.has),
        (records.ARCHITECTURE, "MllamaForConditionalGeneration", architectures.has),
        (records.REASONING_PARSER, "qwen3", functools.partial(parsers.has, "reasoning")),
    ],
)
@pytest.mark.published
def test_the_checks_and_the_recorded_table_agree(kind, name, has):
    table = records.load()
    found = history.releases_with(name, has).found
    recorded = [v for v in found if Version(v) <= Version(table.releases[-1])]
    assert recorded == table.names[kind][name]
