import dataclasses

import pytest
from stage_doubles import CELL, answers_of, crash, death, fault, hang, our_bug, stage, workspace

from vllm_compat.checks.attempt import Attempt
from vllm_compat.checks.model import pipeline
from vllm_compat.checks.model.answers import Gap, Held, NotApplicable
from vllm_compat.checks.model.stage import Stage, Subject
from vllm_compat.checks.model.verdict import verdict
from vllm_compat.core.errors import (
    HarnessError,
    Killed,
    NoUsableGpu,
    Unsupported,
    Untested,
    UsageError,
)
from vllm_compat.core.results import COVERAGE

SOUND = stage("sound", Held())


@pytest.mark.parametrize(
    ("raising", "if_required", "if_optional"),
    [
        (our_bug, "error", "error"),
        (hang, "untested", "pass"),
        (death, "untested", "pass"),
        (lambda: crash("transformers.x"), "untested", "pass"),
        (lambda: Untested("No."), "untested", "pass"),
        (lambda: Unsupported("No."), "unsupported", "unsupported"),
    ],
)
def test_what_cuts_a_stage_short_is_a_gap(raising, if_required, if_optional):
    for is_required, status in ((True, if_required), (False, if_optional)):
        broken = stage("broken", raising=raising(), is_required=is_required)
        outcome = verdict(answers_of([SOUND, broken]))
        assert (outcome.status, [gap["name"] for gap in outcome.not_covered]) == (
            status,
            ["broken"],
        )


def test_a_fault_outlives_a_later_crash_of_its_stage():
    assert verdict(answers_of([stage("one", fault(), raising=our_bug())])).status == "fail"


def test_a_stage_that_says_nothing_gives_no_pass():
    assert verdict(answers_of([SOUND, stage("mute")])).status == "untested"


@pytest.mark.parametrize("stop", [Killed("Killed."), NoUsableGpu("No GPU.")])
def test_what_the_session_handles_is_passed_on(stop):
    with pytest.raises(type(stop)):
        answers_of([stage("one", raising=stop)])


@pytest.mark.parametrize(
    ("first", "settings", "runs"),
    [
        (Held(), {"needs": ("first",)}, True),
        (NotApplicable(), {"needs": ("first",)}, True),
        (Gap("Partial."), {"needs": ("first",)}, True),
        (Gap("No.", "untested"), {"needs": ("first",)}, False),
        (Gap("No.", "untested"), {}, True),
        (Gap("No.", "unsupported"), {"runs_after_errors": True}, False),
        (fault(), {}, False),
        (fault(), {"runs_after_errors": True}, True),
        (fault(), {"runs_after_errors": True, "needs": ("first",)}, False),
    ],
)
def test_when_an_earlier_stage_holds_a_later_one_up(first, settings, runs):
    answers = answers_of([stage("first", first), stage("second", Held(), **settings)])
    assert answers["second"] == ([Held()] if runs else [])
    assert runs or verdict(answers).status != "pass"


def test_answers_are_kept_until_the_model_changes():
    calls, shared = [], workspace()
    counting = Stage("counting", lambda subject: calls.append(1) or [Held()], needs=())
    changed = dataclasses.replace(CELL, model=CELL.model.with_config({"num_labels": 2}))
    for cell in (CELL, dataclasses.replace(CELL, check="pooling"), changed, CELL):
        answers_of([counting], cell, shared)
    assert len(calls) == 2


def test_answers_are_not_kept_once_the_pins_are_known_to_be_broken():
    shared = workspace()
    blaming = Stage("blaming", lambda subject: [Held(str(subject.broken_by))], needs=())
    for culprit in (None, "transformers"):
        subject = Subject(CELL, None, shared, ["load"], None, culprit)
        assert pipeline.run(subject, [blaming]) == {"blaming": [Held(str(culprit))]}


def test_each_stage_has_a_label_and_needs_only_earlier_ones():
    names = [one.name for one in pipeline.STAGES]
    assert len(set(names)) == len(names)
    assert set(names) <= set(COVERAGE)
    for index, one in enumerate(pipeline.STAGES):
        assert set(one.needs) <= set(names[:index]), one.name


@pytest.mark.parametrize("is_under_test", [False, True])
def test_an_attempt_never_swallows_our_own_bug(is_under_test):
    with pytest.raises(HarnessError), Attempt(is_under_test):
        raise our_bug()


@pytest.mark.parametrize("ending", [hang, death])
def test_a_hang_or_a_death_is_an_answer_only_from_the_release_under_test(ending):
    with Attempt(is_under_test=True) as attempt:
        raise ending()
    assert attempt.crash.ending
    with pytest.raises(Untested), Attempt():
        raise ending()


def test_no_stage_catches_a_crash_by_itself(root):
    for path in (root / "compat/vllm_compat/checks/model").rglob("*.py"):
        for line in path.read_text().splitlines():
            assert not ("Crash" in line and ("except " in line or "suppress(" in line)), path


def test_a_damaged_file_that_only_an_optional_stage_reads_makes_the_pass_partial():
    damaged = UsageError("generation_config.json:1:1: not valid JSON.")
    outcome = verdict(
        answers_of([stage("a", Held()), stage("b", raising=damaged, is_required=False)])
    )
    assert (outcome.status, outcome.not_covered[0]["reason"]) == ("pass", str(damaged))
