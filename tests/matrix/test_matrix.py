import contextlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from vllm_compat.cli import main
from vllm_compat.core.errors import UsageError
from vllm_compat.core.settings import Settings
from vllm_compat.run.planning import GROUP_KEYS, plan


@pytest.fixture
def cells(index, model, tmp_path):
    model("deep/chat")
    model("deep/reward", "Qwen2ForSequenceClassification")
    (tmp_path / "deep/a.jinja").write_text("a")

    def of(text, encoding="utf-8", **flags):
        (tmp_path / "deep/matrix.toml").write_bytes(text.encode(encoding))
        return plan(["deep/matrix.toml"], flags, Settings())

    return of


def ids(cells):
    return [cell.id for cell in cells]


def test_each_model_gets_the_checks_that_apply_to_it(cells):
    assert ids(cells('vllm = "0.8.5"\nmodels = ["chat", "reward"]')) == [
        "load[chat, vllm 0.8.5]",
        "load[reward, vllm 0.8.5]",
        "pooling[reward, vllm 0.8.5]",
        "template[chat, vllm 0.8.5]",
    ]


def test_exclusions_take_ranges(cells):
    text = 'vllm = "minors"\nmodels = "chat"\nchecks = "load"\n[[exclude]]\nvllm = ">=0.8,<0.11"'
    assert [cell.environment.vllm for cell in cells(text)] == ["0.5.3", "0.11.0"]


def test_groups_inherit_and_flags_replace(cells):
    text = 'vllm = "0.5.3"\n[[group]]\ntemplates = "a.jinja"\n[[group]]\nvllm = "0.8.5"\nmodels = "reward"'
    assert [cell.environment.vllm for cell in cells(text)] == ["0.5.3", "0.8.5", "0.8.5"]
    assert ids(cells(text, vllm=["latest"], checks=["pooling"])) == ["pooling[reward, vllm 0.11.0]"]


def test_options_and_overrides_are_per_model(cells):
    text = """
        checks = "load"
        options = { seed = 1 }
        models = ["chat", { id = "reward", config = { num_labels = 1 }, options = { task = "embed" } }]
    """
    chat, reward = (cell.model for cell in cells(text))
    assert (chat.options, reward.options) == ({"seed": 1}, {"seed": 1, "task": "embed"})
    assert (reward.config["id2label"], reward.kind) == ({"0": "LABEL_0"}, "embed")


def test_an_expectation_reaches_only_cells_that_could_meet_it(cells):
    text = 'models = "reward"\n[[expect]]\ncode = "pooling.crash"\nreason = "known"'
    assert [len(cell.expected) for cell in cells(text)] == [0, 1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_people_save_them(cells, encoding):
    saved = cells('\r\nvllm = "v0.8.5"\r\nmodels = "chat"\r\nchecks = "LOAD"\r\n', encoding)
    assert ids(saved) == ["load[chat, vllm 0.8.5]"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('\nmodles = "chat"', "matrix.toml:2: Unknown key 'modles'; did you mean 'models'?"),
        ('models = { id = "chat", option = {} }', "did you mean 'options'?"),
        ('models = "chat"\nvllm = 0.10', "matrix.toml:2: 'vllm' needs quotes"),
        ('models = "chat"\nvllm = 0.8.5', "matrix.toml:2: a version needs quotes"),
        ('models = "chat"\nvllm = "0.8.6"', "the nearest is '0.8.5'"),
        ('models = "chat"\nvllm = "lastest"', "did you mean 'latest'?"),
        ('models = "chat"\nvllm = ">1"', "0.5.3 to 0.11.0"),
        ('models = "./caht"', "did you mean 'chat'?"),
        ('templates = "b.jinja"', "did you mean 'a.jinja'?"),
        ('models = "chat"\nchecks = "lod"', "did you mean 'load'?"),
        ('models = "chat"\n[[exclude]]\nmodel = "caht"', "did you mean 'chat'?"),
        ('models = "chat"\n[[expect]]\ncode = "load.crash"', "'reason'"),
        ('models = "chat"\n[[expect]]\ncode = "load.crsh"\nreason = "x"', "'load.crash'?"),
        ('models = "chat"\noptions.trust_remote_code = true', "--trust-remote-code"),
        ('models = "chat"\nweights = "real"', "no weights"),
        ('models = [{ id = "chat", name = "x" }, { id = "reward", name = "x" }]', "'name'"),
        ('vllm = "0.8.5"', "nothing to test"),
    ],
)
def test_a_mistake_is_one_sentence_with_the_nearest_value(cells, text, words):
    with pytest.raises(UsageError) as refusal:
        cells(text)
    assert words in str(refusal.value)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run quikstart", "'quickstart'?"),
        ("run gone.toml", "'gone.toml' does not exist"),
        ("run --model chat --vllm 0.12.0", "'0.11.0'"),
        ("run --model chat --python ./nowhere", "does not exist"),
        ("run --model chat --check lod", "'load'?"),
        ("run --modle chat", "'--model'?"),
        ("run --model chat --device cpu --require-gpu", "cannot be required"),
        ("rnu", "'run'?"),
        ("api ./nowhere", "does not exist"),
        ("api no-such-client", "'no-such-client'"),
        ("run --model arch:Qwen2ForCausalML", "'Qwen2ForCausalLM'?"),
    ],
)
def test_bad_usage_exits_2_and_writes_nothing(index, model, capsys, tmp_path, arguments, words):
    model()
    for version in ("4.0.0", "5.0.0"):
        index.publish(
            "transformers",
            version,
            {"transformers/models/auto/modeling_auto.py": '"Qwen2ForCausalLM"'},
        )
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert not (tmp_path / "vllm-compat-results").exists()


VALUES = st.sampled_from(
    ['"0.8.5"', '"./chat"', "1", "true", "[]", "[[1]]", "{}", "{ id = 1 }", "1979-05-27", '""']
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(st.sampled_from([*GROUP_KEYS, "group"]), VALUES, max_size=3))
def test_any_table_gives_cells_or_a_clear_error(cells, table):
    local = {key: value for key, value in table.items() if value != '"0.8.5"' or key == "vllm"}
    local.pop("transformers", None)
    text = "\n".join(f"{key} = {value}" for key, value in {"models": '"./chat"', **local}.items())
    with contextlib.suppress(UsageError):
        assert cells(text)


@pytest.mark.parametrize(("flags", "releases"), [({}, 5), ({"vllm": ["declared"]}, 2)])
def test_clients_alone_get_every_release_or_their_own_range(cells, index, flags, releases):
    index.publish("tool", "1.0", {"tool.py": "import vllm"}, ["vllm>=0.10"])
    assert len(cells('clients = "tool"', **flags)) == releases
