import json
from pathlib import Path

import pytest

from vllm_compat.core.errors import UsageError
from vllm_compat.core.settings import Settings
from vllm_compat.inputs.model_lookup import find_model
from vllm_compat.inputs.trainers import Training, find_training
from vllm_compat.run.planning import plan

pytestmark = pytest.mark.published

SWIFT = {"swift_version": "4.6.0", "template": "chatml", "system": "Hi", "hub_token": "secret"}
SWIFT["external_plugins"] = ["plugin.py"]
YAML = "stage: sft\nmodel_name_or_path: base\ntemplate: qwen3\nenable_thinking: false\n"
CARD = "---\ntags:\n- generated_from_trainer\n- trl\n---\n\n- TRL: 0.24.0\n"
RECORDS = [
    (
        "args.json",
        json.dumps(SWIFT),
        Training("ms-swift", "4.6.0", "chatml", None, {"system": "Hi"}),
    ),
    (
        "args.json",
        json.dumps({**SWIFT, "system": "Hi 🙂"}),
        Training("ms-swift", "4.6.0", "chatml", None, {"system": "Hi 🙂"}),
    ),
    ("run.yaml", YAML, Training("llamafactory", None, "qwen3", None, {"enable_thinking": False})),
    ("README.md", CARD, Training("trl", "0.24.0")),
    ("training_args.bin", "PK..cllamafactory.hparams.training_args", Training("llamafactory")),
    ("trainer_log.jsonl", "{}", Training("llamafactory")),
    ("README.md", "---\ntags:\n- trl\n---\nA base for TRL's examples.", None),
    ("training_args.bin", "PK..ctransformers.training_args", None),
    ("args.json", '{"template": "of another tool"}', None),
    ("run.yaml", "a: [", None),
    ("run.yaml", YAML.replace("sft", "pt"), None),
    ("args.json", json.dumps({**SWIFT, "use_chat_template": False}), None),
]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["LlamaForCausalLM"]}')
    return tmp_path


def cells(**flags):
    return plan([], {"vllm": "0.8.5", "checks": "load", **flags}, Settings())


@pytest.mark.parametrize(("name", "text", "training"), RECORDS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_trainer_is_known_by_what_it_leaves(folder, name, text, training, encoding, newline):
    (folder / name).write_text(text, encoding, newline=newline)
    assert find_model(str(folder), Path()).training == training


def test_a_record_changes_the_fingerprint_and_reaches_no_reproduction(folder):
    before = find_model(str(folder), Path()).fingerprint
    (folder / "args.json").write_text(json.dumps(SWIFT))
    model = find_model(str(folder), Path())
    assert (model.fingerprint != before, [*model.small_files]) == (True, ["config.json"])


def test_the_flag_adds_to_the_files_or_overrules_them(folder):
    (folder / "args.json").write_text(json.dumps(SWIFT))

    def training(flag):
        return cells(models=str(folder), trained_with=flag)[0].model.training

    assert (training("Swift:qwen").template, training("swift").settings) == (
        "qwen",
        {"system": "Hi"},
    )
    assert training("LLaMA-Factory : glm4") == Training(
        "llamafactory", None, "glm4", is_stated=True
    )
    assert training("none") is None


@pytest.mark.parametrize(
    ("source", "words"),
    [("axolotl", "llamafactory"), ("trl:absent.jinja", "absent.jinja"), (":qwen", "TRAINER")],
)
def test_a_wrong_trainer_is_bad_input(source, words):
    with pytest.raises(UsageError, match=words):
        find_training(source, Path())


def test_a_served_template_gets_a_load_cell_only_if_the_trainer_is_known(folder):
    (template := folder / "served.jinja").write_text("{{ messages }}")
    given = {"models": str(folder), "templates": str(template)}
    assert [cell.template for cell in cells(**given)] == [None]
    assert [cell.template.source for cell in cells(**given, trained_with="trl")] == [str(template)]


def test_two_groups_with_other_messages_share_the_load_cell(folder):
    for name in "ab":
        (folder / f"{name}.jsonl").write_text(json.dumps([{"role": "user", "content": name}]))
    groups = "".join(f'[[group]]\nmessages = "{name}.jsonl"\n' for name in "ab")
    (folder / "m.toml").write_text(f'models = "./"\nvllm = "0.8.5"\nchecks = "load"\n{groups}')
    (cell,) = plan([str(folder / "m.toml")], {}, Settings())
    assert [one["messages"][0]["content"] for one in cell.conversations] == ["a", "b"]
