"""`lookup` on the shipped table."""

import io
import json
import shlex
import socket

import pytest
from packaging.version import Version

from vllm_compat.cli import _parse, main
from vllm_compat.core.errors import HarnessError
from vllm_compat.table import records


@pytest.fixture
def lookup(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "socket", None)

    def ask(*words):
        status = main(["lookup", *words])
        return status, " ".join("".join(capsys.readouterr()).split())

    return ask


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["Qwen3ForCausalLM"], "registered 0.8.4 to"),
        (["arch:qwen3forcausallm"], "unregistered 0.1.4 to 0.8.3"),
        (["Qwen2ForSequenceClassification"], "ran right"),
        (["--", "--enable-reasoning"], "in 0.7.1 to 0.9.2 not in"),
        (["--enable-reasoning"], "in 0.7.1 to 0.9.2 not in"),
        (["enable_reasoning"], "--enable-reasoning: server flag"),
        (["--num_scheduler_steps=8"], "--num-scheduler-steps: server flag"),
        (["--speculative-config.model"], "--speculative-config: server flag"),
        (["--no-enable-prefix-caching"], "--no-enable-prefix-caching: server flag in"),
        (["--max-model-len", "4096"], "--max-model-len: server flag"),
        (["max-model-len: 4096"], "--max-model-len: server flag"),
        (["--chat-template=./a/b.jinja"], "--chat-template: server flag"),
        (["-O3"], "-O: server flag in 0.6.5 to"),
        (["export VLLM_USE_V1=0"], "VLLM_USE_V1: variable"),
        (["--override-pooler-config"], "instead --pooler-config"),
        (['{"vocab_size": 1, "architectures": ["OPTForCausalLM"]}'], "OPTForCausalLM: arch"),
        (
            ["Llama-3.1-8B-Instruct"],
            "LlamaForCausalLM: architecture of Llama-3.1-8B-Instruct, by a guess",
        ),
        (["Llama 3.1 8B"], "--tool-call-parser llama3_json"),
        (["Qwen3.5"], "Qwen3_5MoeForConditionalGeneration: architecture"),
        (["qwen/qwen3-8b"], "first release 0.8.4"),
        (["-tp"], "server flag in 0.1.4 to"),
        ([" VLLM_USE_V1=0 "], "variable in 0.6.4 to 0.11.0 not in"),
        (["qwen3_coder"], "tool parser in 0.10.0 to"),
        (["mistral"], "mistral: reasoning parser"),
    ],
)
def test_a_name_as_people_type_it(lookup, words, said):
    status, text = lookup(*words)
    assert (status, said in text) == (0, True), text
    assert (
        f"Recorded, and not checked now. The releases' sources were read on {records.load().date}"
        in text
    )
    assert _parse(shlex.split(text.rpartition(" vllm-compat ")[2])).vllm == ["latest"]


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("Qwen3ForCausalLM", "--model arch:Qwen3ForCausalLM --vllm latest"),
        ("MllamaForConditionalGeneration", "arch:MllamaForConditionalGeneration --vllm 0.8.5"),
        ("MedusaModel", '--model "$MODEL" --vllm latest'),
    ],
)
def test_the_command_names_a_release_that_can_run_the_architecture(lookup, name, ending):
    assert lookup(name)[1].endswith(ending)


def test_a_known_fault_comes_with_its_fix(lookup):
    _, text = lookup("Gemma3nForCausalLM")
    assert "load.wrong-result" in text
    assert "flags --model-impl transformers" in text
    assert "ran on the CPU" in text


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("Qwen3ForCasualLM", "did you mean 'Qwen3ForCausalLM'?"),
        ("0.8.5..9.9", "no release 9.9"),
        ('{"architectures": []}', "names no 'architectures'"),
        ("my-model", "is called"),
        ("--owls", "as recorded on"),
        ("", "is empty"),
        ("x" * 5000, "at most 1000 characters"),
        ("./no/such/folder", "does not exist"),
        ("\x1b[2J", "is called"),
    ],
)
def test_what_is_not_known_is_status_2(lookup, name, said):
    status, text = lookup("--", name)
    assert (status, said in text, "\x1b" in text) == (2, True, False), text


def save(path, encoding="utf-8", **config):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(config), encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["my model", "my model/config.json"])
def test_a_folder_stands_for_its_architecture(lookup, tmp_path, encoding, name):
    save(tmp_path / "my model/config.json", encoding, architectures=["Qwen3ForCausalLM"])
    status, text = lookup(name)
    assert (status, text.endswith("run --model 'my model' --vllm latest")) == (0, True), text
    assert text.startswith("Qwen3ForCausalLM")


def test_a_folder_goes_before_a_parser_of_its_name(lookup, tmp_path):
    (tmp_path / "mistral").mkdir()
    assert lookup("mistral")[1].startswith("mistral: tool parser")
    save(tmp_path / "mistral/config.json", architectures=["MistralForCausalLM"])
    assert lookup("mistral")[1].startswith("MistralForCausalLM")


def test_an_adapter_stands_for_its_base_in_the_hubs_cache(lookup, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    save(tmp_path / "models--owls--big/snapshots/1/config.json", architectures=["GPT2LMHeadModel"])
    save(tmp_path / "lora/adapter_config.json", base_model_name_or_path="owls/big")
    assert lookup("owls/big")[1].startswith("GPT2LMHeadModel")
    assert lookup("lora")[1].endswith("--model owls/big --adapter lora --vllm latest")


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"architectures": ["OwlForCausalLM"]}, "transformers backend may run it"),
        ({"architectures": "Owl"}, "names no 'architectures'"),
    ],
)
def test_a_model_that_the_table_lacks(lookup, tmp_path, config, said):
    save(tmp_path / "model/config.json", **config)
    status, text = lookup("model")
    assert (status, said in text) == (2, True), text


def test_the_shipped_table_is_small_and_covers_what_it_should():
    table, text = records.load(), records.SHIPPED.read_text()
    series = list({Version(release).release[:2]: release for release in table.releases}.values())
    assert len(text) < 1_000_000
    assert {"0.8.5", "0.11.0"} <= table.runs.keys()
    ran = {Version(release).release[:2] for release in table.runs}
    assert {Version(release).release[:2] for release in series[-6:]} <= ran
    assert not any(path in text for path in ("/tmp/", "/root/", "/home/", "site-packages"))


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("guided_json", ["guided_json: request field", "0.3.3 to 0.11.2", "--vllm 0.11.2"]),
        ("reasoning_content", ["reasoning_content: reply field", "0.7.1 to 0.15.1"]),
        ("seed", ["--seed: server flag", "seed: request field"]),
    ],
)
def test_a_field_of_a_request_or_a_reply(capsys, name, said):
    assert main(["lookup", name]) == 0
    printed = capsys.readouterr().out
    assert [text for text in said if text not in printed] == []


def test_models_come_before_a_parser_unless_the_word_is_exactly_its_name(lookup):
    text = lookup("Qwen3")[1]
    assert (text.startswith("Qwen3ForCausalLM"), "qwen3: reasoning parser" in text) == (True, True)
    assert lookup("qwen3")[1].startswith("qwen3: reasoning parser")


def test_a_hub_models_own_config_goes_before_a_guess(lookup, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    save(tmp_path / "models--a--Qwen3-1B/snapshots/1/config.json", architectures=["OPTForCausalLM"])
    assert lookup("a/Qwen3-1B")[1].startswith("OPTForCausalLM: architecture of a/Qwen3-1B first")


def test_a_cached_config_goes_before_vllms_list(lookup, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    assert lookup("Qwen/Qwen3-8B")[1].startswith("Qwen3ForCausalLM")
    config = tmp_path / "models--Qwen--Qwen3-8B/snapshots/1/config.json"
    save(config, architectures=["OPTForCausalLM"])
    assert lookup("Qwen/Qwen3-8B")[1].startswith("OPTForCausalLM")


def test_a_hub_id_is_guessed_at_where_the_hub_does_not_answer(lookup, monkeypatch):
    def refuse(model):
        raise HarnessError("The hub cannot be reached.")

    monkeypatch.setattr("vllm_compat.inputs.hub.config_file", refuse)
    status, text = lookup("b/Qwen3-1B")
    assert (status, "by a guess" in text, "cannot be reached" in text) == (0, True, True)
    assert lookup("b/owl")[0] == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_is_read_from_the_input(lookup, monkeypatch, encoding):
    config = json.dumps({"architectures": ["OPTForCausalLM"], "id2label": "x" * 5000}, indent=2)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(config.encode(encoding))))
    assert lookup("-")[1].startswith("OPTForCausalLM: architecture")


def test_two_releases_are_compared_with_what_went_first(lookup):
    status, text = lookup("0.11.0..0.36.0")
    titles = [
        text.index(f" {title} ")
        for title in ("Removed", "Changed defaults", "Verdicts that changed", "New")
    ]
    assert (status, sorted(titles)) == (0, titles)
    assert titles[0] < text.index("guided_json -> structured_outputs.json") < titles[1]
