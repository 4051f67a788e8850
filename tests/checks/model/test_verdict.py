import pytest
from hypothesis import given
from hypothesis import strategies as st
from stage_doubles import death, fault

from vllm_compat.checks.attempt import NO_ANSWER
from vllm_compat.checks.base import HINDERED
from vllm_compat.checks.fault import Fault
from vllm_compat.checks.model.answers import Gap, Held, NotApplicable, Note
from vllm_compat.checks.model.verdict import verdict

ANSWERS = st.sampled_from(
    [
        Held("It held."),
        NotApplicable(),
        Note("a remark"),
        fault("an error"),
        fault("a warning", "warning"),
        *(Gap("Not run.", status) for status in (None, "untested", "unsupported", "error")),
    ]
)
RUNS = st.dictionaries(st.sampled_from("abcde"), st.lists(ANSWERS, max_size=3))


def said(answers, kind):
    return [one for of_stage in answers.values() for one in of_stage if isinstance(one, kind)]


@given(RUNS)
def test_a_cell_fails_if_and_only_if_a_stage_found_an_error(answers):
    has_error = any(found.is_error for found in said(answers, Fault))
    assert (verdict(answers).status == "fail") == has_error


@given(RUNS)
def test_a_plain_pass_needs_every_stage_to_hold_or_not_to_apply(answers):
    outcome = verdict(answers)
    is_earned = (
        all(said({"": one}, Held | NotApplicable) for one in answers.values())
        and bool(said(answers, Held))
        and not said(answers, Gap)
        and not any(found.is_error for found in said(answers, Fault))
    )
    assert (outcome.status == "pass" and not outcome.not_covered) == is_earned


@given(RUNS)
def test_every_gap_is_listed_whatever_the_status(answers):
    named = {stage for stage, one in answers.items() if said({stage: one}, Gap)}
    assert {gap["name"] for gap in verdict(answers).not_covered} == named


@given(RUNS, st.randoms())
def test_the_status_does_not_depend_on_the_order_of_the_stages(answers, random):
    shuffled = dict(random.sample(list(answers.items()), len(answers)))
    assert verdict(shuffled).status == verdict(answers).status


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        ([None], "pass"),
        ([None, "untested"], "untested"),
        (["unsupported", "untested"], "unsupported"),
        (["untested", "error", "unsupported"], "error"),
    ],
)
def test_the_gravest_gap_decides(statuses, expected):
    gaps = {f"stage {n}": [Gap(f"It is {status}.", status)] for n, status in enumerate(statuses)}
    outcome = verdict({"arithmetic": [Held("It is pass.")], **gaps})
    assert (outcome.status, outcome.reason.partition(".")[0]) == (expected, f"It is {expected}")


def test_a_cell_without_a_verdict_says_what_held_and_which_rule_decided():
    stopped = Gap("No reference.", "untested", rule="a-rule")
    outcome = verdict({"engine-run": [Held()], "arithmetic": [stopped], "config": [Held()]})
    assert (outcome.covered, outcome.details["blame"]) == (["config", "engine-run"], "a-rule")
    assert outcome.reason.endswith("at its own length; a run of the engine.")


def test_a_warning_from_a_step_that_died_makes_the_pass_partial():
    died = fault(severity="warning", crash=death())
    outcome = verdict({"requests": [died, Held()]})
    assert (outcome.status, outcome.not_covered[0]["name"]) == ("pass", "requests")
    assert not verdict({"requests": [fault(severity="warning"), Held()]}).not_covered


def test_a_gap_that_may_close_the_next_time_keeps_the_verdict_from_being_reused():
    for rule, is_kept in ((NO_ANSWER, False), ("needs-gpu", True)):
        outcome = verdict({"config": [Held(), Gap("Not run.", rule=rule)]})
        assert (HINDERED not in outcome.details) == is_kept
