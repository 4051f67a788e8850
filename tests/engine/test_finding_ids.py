"""Rewording a message does not change its finding's id."""

import contextlib
import dataclasses

import pytest
from injecting import SETTINGS, sharing_workers

from vllm_compat.checks.serve import faults as serve_faults
from vllm_compat.checks.serve import flags, surroundings
from vllm_compat.checks.template import verdict
from vllm_compat.checks.tools import faults as tools_faults
from vllm_compat.checks.tools import trial
from vllm_compat.checks.tools.server import Parsers
from vllm_compat.run.planning import plan
from vllm_compat.run.session import Session

LOSSY = "{% for m in messages if m.role != 'system' %}{{ m.content or '' }}{% endfor %}"


@pytest.fixture(scope="module")
def messages_by_id():
    def judge(**axes):
        (cell,) = plan([], {"vllm": "0.8.5", **axes}, SETTINGS)
        with contextlib.closing(Session(SETTINGS, print)) as session:
            return {f.id: f.message for f in session.judge(cell).outcome.findings}

    with sharing_workers():
        yield judge


def reworded(make_fault):
    def make(*arguments, **keywords):
        fault = make_fault(*arguments, **keywords)
        return dataclasses.replace(fault, message=f"in other words, {fault.message}")

    return make


def assert_only_words_differ(before, after):
    assert before
    assert before.keys() == after.keys()
    assert all(before[name] != after[name] for name in before)


def test_a_template_finding(messages_by_id, tmp_path, monkeypatch):
    (tmp_path / "lossy.jinja").write_text(LOSSY)
    axes = {"checks": "template", "templates": str(tmp_path / "lossy.jinja")}
    before = messages_by_id(**axes)
    assert "template.lost-6ddf174c" in before  # As in results that users have kept.
    monkeypatch.setattr(verdict, "SENTENCES", dict.fromkeys(verdict.SENTENCES, "It is wrong"))
    assert_only_words_differ(before, messages_by_id(**axes))


def test_a_tools_finding(messages_by_id, root, monkeypatch):
    template = str(root / "matrices/templates/calling.jinja")
    axes = {"checks": "tools", "templates": template, "tool_parsers": "hermes"}
    before = messages_by_id(**axes)
    monkeypatch.setattr(trial, "fault_of", reworded(tools_faults.fault_of))
    monkeypatch.setattr(Parsers, "__str__", Parsers.__repr__)
    assert_only_words_differ(before, messages_by_id(**axes))


def test_a_serve_finding(messages_by_id, tmp_path, monkeypatch):
    (tmp_path / "a.sh").write_text("CUDA_VISIBLE_DEVICES=0 vllm serve m -tp 2 --dtype owl")
    axes = {"checks": "serve", "deployments": str(tmp_path / "a.sh")}
    before = messages_by_id(**axes)
    for module in (flags, surroundings):
        monkeypatch.setattr(module, "fault_at", reworded(serve_faults.fault_at))
    assert_only_words_differ(before, messages_by_id(**axes))
