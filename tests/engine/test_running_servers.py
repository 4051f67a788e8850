"""The `server` command against real servers, sound and broken."""

import json
from pathlib import Path

import pytest
import silent_faults
from real_servers import python_of, serving
from silent_faults import CHAT, EMBEDDER, RERANKER, edit

from vllm_compat.inputs import hub

OLD = "0.8.5"
BATCH = Path(__file__).parents[1] / "request_files/batch.jsonl"
CALLING = Path(__file__).parents[2] / "matrices/templates/calling.jinja"
TOOLS = ("--chat-template", CALLING, "--enable-auto-tool-choice", "--tool-call-parser")
FEW_DOZEN = 36


def weights(model):
    return hub.find(model).folder(True)


@pytest.fixture
def ask(compat, newest):
    def run(url, *words):
        # Its transformers and torch are installed already.
        done = compat("server", url, *words, "--python", python_of(newest))
        assert done.cell()["details"]["sent"] <= FEW_DOZEN
        return done

    return run


@pytest.fixture
def copy(tmp_path):
    return silent_faults.write(tmp_path, "chat-sound", with_weights=True)


def causes(run):
    errors = run.findings(run.cell(), severity="error", code="server.differs")
    assert run.status == bool(errors), run.stdout
    return {finding["name"]: finding["message"] for finding in errors}


class TestOneSoundServer:
    """Where the checkpoint is changed and not the server, one start serves several tests."""

    @pytest.fixture(scope="class")
    @staticmethod
    def url():
        with serving(OLD, weights(CHAT)) as address:
            yield address

    def test_it_passes_as_far_as_its_files_tell(self, ask, url):
        cell = ask(url, "--model", CHAT).cell()
        assert cell["status"] == "pass"
        assert [gap["name"] for gap in cell["not_covered"]] == ["arithmetic"]

    @pytest.mark.thorough
    def test_it_passes(self, ask, url):
        cell = ask(f"{url}/v1", "--model", CHAT, "--real-weights").cell()
        assert (cell["status"], cell["vllm"], cell["not_covered"]) == ("pass", OLD, [])
        wanted = {"tokens", "chat-template", "stopping", "structured-output", "arithmetic"}
        assert wanted <= set(cell["covered"])

    def test_it_differs_from_another_checkpoint(self, ask, url, copy):
        template = "{% for m in messages %}{{ m.content }}{{ '<|im_start|>' * (m.role == 'assistant') }}{% endfor %}"
        edit(copy / "tokenizer_config.json", chat_template=template)
        edit(copy / "config.json", rope_theta=10000)
        found = causes(ask(url, "--model", copy, "--real-weights"))
        assert found.keys() == {"chat-template", "stop-token", "rope_theta"}
        assert "rope_theta 100000, where the checkpoint has 10000" in found["rope_theta"]


@pytest.mark.thorough
def test_without_an_interpreter_no_vllm_is_installed(compat, newest):
    with serving(newest, weights(CHAT)) as url:
        run = compat("server", url, "--model", CHAT)
    assert (run.cell()["status"], run.results["environments"]) == ("pass", [])
    assert [gap["name"] for gap in run.cell()["not_covered"]] == ["arithmetic"]


@pytest.mark.thorough
@pytest.mark.parametrize("model", [CHAT, EMBEDDER, RERANKER])
def test_two_releases_pass_and_agree(ask, newest, model):
    length = 256 if model == EMBEDDER else 512
    # Two at once is the point here. Both are small, and their caches are capped.
    with (
        serving(OLD, weights(model), length=length) as old,
        serving(newest, weights(model), length=length) as new,
    ):
        for url, other in ((old, new), (new, old)):
            cell = ask(url, "--model", model, "--real-weights", "--against", other).cell()
            assert (cell["status"], cell["not_covered"]) == ("pass", []), cell["reason"]
            assert {"arithmetic", "against-numbers"} <= set(cell["covered"])
        if model == CHAT:
            run = ask(new, "--against", old, "--requests", BATCH)
            assert "guided_choice changes the answer" in causes(run)["request"]
            assert [f["line"] for f in run.findings(run.cell(), severity="error")] == [2]
            assert run.findings(run.cell(), name="reasoning_content")


@pytest.mark.thorough
def test_half_precision_is_no_fault(ask, newest):
    with serving(newest, weights(CHAT), "--dtype=bfloat16") as url:
        assert not causes(ask(url, "--model", CHAT, "--real-weights"))


@pytest.mark.thorough
def test_another_template_and_a_wrong_rope_theta(ask, newest):
    rope = json.dumps({"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}})
    flags = "--chat-template", CALLING, "--hf-overrides", rope
    with serving(newest, weights(CHAT), *flags) as url, serving(OLD, weights(CHAT)) as sound:
        found = causes(ask(url, "--model", CHAT, "--real-weights", "--against", sound))
    assert found.keys() == {"chat-template", "rope_theta", "numbers"}
    assert "rope_theta 10000, where the checkpoint has 100000" in found["rope_theta"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("parser", "wanted"), [("hermes", set()), ("pythonic", {"tool-call-parser"})]
)
def test_a_tool_parser(ask, newest, copy, parser, wanted):
    edit(copy / "tokenizer_config.json", chat_template=CALLING.read_text())
    with serving(newest, copy, *TOOLS, parser) as url:
        run = ask(url, "--model", copy)
    assert causes(run).keys() == wanted
    assert wanted or "tool-calls" in run.cell()["covered"]


@pytest.mark.thorough
def test_a_reasoning_parser_that_swallows_answers(ask, newest, copy):
    tokenizer = copy / "tokenizer.json"
    for path in (tokenizer, copy / "tokenizer_config.json"):
        text = path.read_text().replace("<repo_name>", "<think>").replace("<reponame>", "</think>")
        path.write_text(text)
    with serving(newest, copy, "--reasoning-parser", "deepseek_r1") as url:
        assert causes(ask(url)).keys() == {"reasoning-parser"}


@pytest.mark.thorough
def test_other_pooling(ask):
    flags = "--override-pooler-config", '{"pooling_type": "CLS"}'
    with serving(OLD, weights(EMBEDDER), *flags, length=256) as url:
        assert "cls pooling" in causes(ask(url, "--model", EMBEDDER, "--real-weights"))["pooling"]


@pytest.mark.thorough
def test_an_adapter_that_is_not_applied(ask, samples):
    folder = samples("adapters")
    modules = [f"{name}={folder / name}" for name in ("sound", "other-prefix")]
    with serving(
        OLD, folder / "base", "--enable-lora", "--lora-modules", *modules, length=1024
    ) as url:
        assert "'other-prefix' is not applied" in causes(ask(url))["adapter"]
        words = "--model", folder / "sound", "--real-weights", "--served-model-name"
        applied = ask(url, *words, "sound")
        assert "arithmetic" in applied.cell()["covered"]
        assert len(applied.cell()["findings"]) == 1
        run = ask(url, *words, "chat")
    assert [f for f in run.results["findings"] if "the base alone" in f["message"]]
