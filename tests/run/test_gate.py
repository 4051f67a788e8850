"""What the user named must get a verdict. The checks are replaced, since only statuses matter here."""

import contextlib
import sys
from pathlib import Path

import pytest

from vllm_compat import api
from vllm_compat.checks.registry import CHECKS
from vllm_compat.cli import main
from vllm_compat.core.results import Outcome
from vllm_compat.core.settings import Settings
from vllm_compat.run.planning import plan
from vllm_compat.runtime.environments import building
from vllm_compat.runtime.environments.environment import Environment

EXPECTED = '[[expect]]\ncode = "unsupported"\nreason = "too old"'


@pytest.fixture
def statuses(index, model, monkeypatch):
    """The status that each check gives, which a test may set."""
    given = {"load": "pass", "template": "pass"}

    def use(request, *rest):
        environment = Environment(sys.executable, "3", {"vllm": request.vllm}, False)
        return contextlib.nullcontext(environment)

    model("chat")
    monkeypatch.setattr(building, "use", use)
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    for name in given:
        monkeypatch.setattr(CHECKS[name], "run", lambda cell, _: Outcome(given[cell.check], "Why."))
    return given


def run(*flags, matrix=""):
    """Return the exit status, which `report` must give again."""
    Path("matrix.toml").write_text(f'models = "chat"\n{matrix}')
    status = main(["run", "matrix.toml", "--device=cpu", "--fresh", "--out=out", *flags])
    assert main(["report", "out", "--out=again"]) == status
    return status


@pytest.mark.parametrize(("status", "if_named"), [("unsupported", 1), ("untested", 3), ("pass", 0)])
def test_only_a_named_release_must_give_a_verdict(statuses, capsys, status, if_named):
    statuses["load"] = status
    assert (run("--vllm=>=0.10"), run()) == (0, 0)
    assert "does not pass" not in capsys.readouterr().out
    assert run("--vllm=0.8.5") == if_named
    assert (f"load[chat, vllm 0.8.5] is {status}." in capsys.readouterr().out) == bool(if_named)


@pytest.mark.parametrize(("status", "wanted"), [("untested", 0), ("unsupported", 1), ("error", 3)])
def test_allow_untested_allows_nothing_else(statuses, status, wanted):
    statuses["load"] = status
    assert run("--vllm=0.8.5", "--check=load", "--allow-untested") == wanted
    results = api.run(models="chat", vllm="0.8.5", device="cpu", allow_untested=True)
    assert results.exit_status == wanted
    assert api.run(models="chat", vllm="0.8.5", device="cpu").exit_status == (wanted or 3)
    assert main(["report", "vllm-compat-results", "--out=again", "--allow-untested"]) == wanted


@pytest.mark.parametrize(
    ("status", "wanted", "words"),
    [
        ("unsupported", 0, "unsupported (expected)"),
        ("pass", 0, "no longer gives unsupported (too old)"),
        ("untested", 3, "--allow-untested"),
    ],
)
def test_a_matrix_may_expect_a_refusal(statuses, capsys, status, wanted, words):
    statuses["load"] = status
    assert run("--vllm=0.8.5", "--check=load", matrix=EXPECTED) == wanted
    assert words in capsys.readouterr().out


def test_a_base_model_needs_no_template_unless_that_is_asked_for(statuses):
    statuses["template"] = "unsupported"
    assert run("--vllm=0.8.5") == 0
    assert run("--vllm=0.8.5", "--check=template") == 1
    assert run("--vllm=0.8.5", "--require=chat") == 1


def named(**flags):
    cells = plan([], {"checks": "load", **flags}, Settings(), is_gate=True)
    assert cells
    return [cell.id.removeprefix("load") for cell in cells if cell.is_named]


@pytest.mark.parametrize(
    ("specs", "releases"),
    [
        (["latest"], ["0.11.0"]),
        (["==0.8.5"], ["0.8.5"]),
        (["0.10"], ["0.10.0"]),
        (["all", "0.8.4"], ["0.8.4"]),
        (["0.8.*", "==0.8.*", "minors", "~=0.8.4", ">=0.11"], []),
    ],
)
def test_which_specs_name_a_release(index, model, specs, releases):
    model("chat")
    assert named(models="chat", vllm=specs) == [f"[chat, vllm {release}]" for release in releases]


def test_a_range_of_pins_is_exempt(index, model):
    model("chat")
    index.publish("transformers", "4.44.0")
    assert named(models="chat", vllm="0.8.5", transformers="4.44.0")
    assert not named(models="chat", vllm="0.8.5", transformers=">=4")


@pytest.mark.published
def test_a_patterns_models_are_exempt_unless_they_are_named_too():
    models = ["arch:Qwen2*", "arch:Qwen2ForCausalLM"]
    assert named(models=models, vllm="0.8.5") == ["[arch:Qwen2ForCausalLM, vllm 0.8.5]"]


def test_a_deployments_model_that_is_not_at_hand_is_exempt(index):
    Path("serve.sh").write_text("vllm serve /models/elsewhere\n")
    flags = {"deployments": "serve.sh", "checks": ["serve", "load"]}
    assert named(**flags, vllm="0.8.5") == ["serve[serve.sh, vllm 0.8.5]"]
    assert not named(**flags)
