"""`selftest --device cuda`, with the card's verdicts injected."""

import dataclasses

import pytest

from vllm_compat.cli import main
from vllm_compat.core.results import Outcome
from vllm_compat.inputs import architectures
from vllm_compat.run import gpu_selftest, session
from vllm_compat.runtime import gpus

pytestmark = pytest.mark.published

H100 = gpus.Gpu("H100", "580", (9, 0), 80 * gpus.GIB, 13, "GPU-secret")
REHEARSED = {"memory": {"kv_cache_gib": 50.0}, "rehearsal": {"cache": 2**21, "max_model_len": 2048}}


@pytest.fixture
def selftest(monkeypatch, tmp_path):
    """Run the command. `on_card` has the outcomes, by case, in which the card is not as it should be."""
    monkeypatch.setattr(gpus, "find_gpus", lambda: [H100])
    monkeypatch.setattr(architectures, "check_name", lambda *given: None)

    def run(on_card):
        def outcome(cell):
            name = cell.model.name if cell.model else ""
            details = {"attention": "FlashAttention", "kv_cache_tokens": 50 * 2**20}
            sound = Outcome(
                "fail" if "planted" in name else "pass", "", details=details | REHEARSED
            )
            return dataclasses.replace(sound, **on_card.get(name, {}))

        def judge_all(self, cells, report):
            for cell in cells:
                found = outcome(cell)
                report(cell, session.Judged(self._result(cell, found, None), found, None))

        monkeypatch.setattr(session.Session, "judge_all", judge_all)
        status = main(["selftest", "--device=cuda", "--vllm=0.8.5", f"--out={tmp_path}/out"])
        return status, (tmp_path / "out" / gpu_selftest.FILE).read_text()

    return run


def test_a_card_that_agrees_passes(selftest):
    status, page = selftest({})
    assert status == 0
    assert "| 0.8.5 | experts | load | pass | pass | pass |  |" in page
    assert ("H100" in page, "secret" in page) == (True, False)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("planted: another norm", {"status": "pass"}, "the planted fault was missed"),
        ("experts", {"status": "fail"}, "the CPU says pass"),
        (
            "experts",
            {"details": {"attention": "Triton"}},
            "is Triton, and was rehearsed as FlashAttention",
        ),
        (
            "memory",
            {"details": {"kv_cache_tokens": 40 * 2**20}},
            "has 40.0 GiB, and was rehearsed with 50.0",
        ),
    ],
)
def test_each_difference_is_named(selftest, name, change, words):
    status, page = selftest({name: change})
    assert (status, words in page) == (1, True)


def test_a_case_without_a_verdict_is_no_pass(selftest):
    assert selftest({"experts": {"status": "untested"}})[0] == 3


def test_without_a_card_one_line_says_so(monkeypatch, capsys):
    monkeypatch.setattr(gpus, "find_gpus", lambda: "no NVIDIA GPU was found")
    assert main(["selftest", "--device=cuda"]) == 3
    assert capsys.readouterr().err.count("\n") == 1
