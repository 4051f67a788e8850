import pytest

from vllm_compat.core.errors import UsageError
from vllm_compat.core.settings import Settings
from vllm_compat.inputs.parsers import first_release, names_in
from vllm_compat.run.planning import plan

pytestmark = pytest.mark.published


@pytest.fixture
def cells(tmp_path):
    def of(text):
        (tmp_path / "t.jinja").write_text("{{ messages }}")
        (tmp_path / "m.toml").write_text(f'vllm = "0.8.5"\ntemplates = "t.jinja"\n{text}')
        planned = plan([str(tmp_path / "m.toml")], {}, Settings())
        return [(c.tool_parser, c.reasoning_parser) for c in planned if c.check == "tools"]

    return of


def test_without_a_parser_there_is_no_cell(cells):
    assert cells("") == []


def test_parsers_multiply_and_can_be_excluded(cells):
    text = 'tool_parsers = ["hermes", "AUTO"]\nreasoning_parsers = ["granite", "none"]\n'
    text += '[[exclude]]\ntool_parser = "hermes"\nreasoning_parser = "granite"'
    assert cells(text) == [("hermes", "none"), ("auto", "granite"), ("auto", "none")]


def test_a_name_that_no_release_has_is_refused_before_anything_is_installed(cells):
    with pytest.raises(UsageError, match="did you mean 'hermes'"):
        cells('tool_parsers = "hermez"')


@pytest.mark.parametrize(
    ("version", "counts"), [("0.5.4", [0, 0]), ("0.8.5", [10, 2]), ("0.11.0", [24, 9])]
)
def test_the_names_are_read_from_each_release(version, counts):
    assert [len(names_in(kind, version)) for kind in ("tool", "reasoning")] == counts


def test_the_first_release_of_a_parser():
    assert first_release("reasoning", "qwen3") == "0.9.0"
