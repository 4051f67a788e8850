import dataclasses

from hypothesis import given
from hypothesis import strategies as st
from stage_doubles import CELL, answers_of, fault

from vllm_compat.checks.change import Change
from vllm_compat.checks.model.answers import Gap, Held
from vllm_compat.checks.model.search import MAX_CHANGES, MAX_TRIES, Run, changes_for, search
from vllm_compat.checks.model.stage import Stage


def needing(option, offers=None, then=Held(), severity="error"):  # noqa: B008
    """A stage that has a fault until `option` is set."""
    changes = [Change(options={name: True}) for name in ([option] if offers is None else offers)]

    def run(subject):
        return (
            [then]
            if option in subject.model.options
            else [fault(option, severity, changes=changes), Held()]
        )

    return Stage(option, run, needs=())


def mend(*stages, **options):
    """Return what the search finds, and each cell that it tried."""
    tried = []

    def rerun(run, step):
        tried.append(dataclasses.replace(run.cell, model=step.change.applied_to(run.cell.model)))
        return Run(tried[-1], answers_of(stages, tried[-1]), (*run.steps, step))

    cell = dataclasses.replace(CELL, model=dataclasses.replace(CELL.model, options=options))
    start = Run(cell, answers_of(stages, cell))
    return search(start, changes_for(start), rerun), tried


@given(st.lists(st.booleans(), min_size=1, max_size=MAX_CHANGES))
def test_there_is_a_fix_only_if_every_fault_can_be_mended(can_be_mended):
    stages = [needing(f"o{n}", None if can else ["useless"]) for n, can in enumerate(can_be_mended)]
    found, _ = mend(*stages)
    assert bool(found) == all(can_be_mended)
    assert not found or (found.status, len(found.steps)) == ("pass", len(stages))


def test_a_change_that_only_turns_the_fault_into_a_gap_is_no_fix():
    found, tried = mend(
        Stage("sound", lambda s: [Held()], needs=()), needing("a", then=Gap("Skipped."))
    )
    assert (found, len(tried)) == (None, 1)


def test_a_mended_fault_without_a_verdict_is_returned_only_as_a_last_resort():
    unknown = Stage(
        "later", lambda s: [Held() if "b" in s.model.options else Gap("No.", "untested")], needs=()
    )
    assert mend(needing("a"), unknown)[0].status == "untested"
    changes = [Change(options={"a": 1}), Change(options={"a": 1, "b": 1})]
    first = Stage("a", lambda s: [Held() if s.model.options else fault(changes=changes)], needs=())
    assert mend(first, unknown)[0].status == "pass"


def test_a_change_that_breaks_an_earlier_stage_is_not_followed():
    def picky(subject):
        return (
            [fault("picky", changes=[Change(options={"a": True})])]
            if subject.model.options
            else [Held()]
        )

    found, tried = mend(Stage("picky", picky, needs=()), needing("a", ["b"]))
    assert (found, len(tried)) == (None, 1)


def test_a_warning_elsewhere_is_left_alone():
    found, _ = mend(needing("tight", severity="warning"), needing("a"))
    assert list(found.cell.model.options) == ["a"]


def test_a_refusal_is_mended_by_leaving_out_an_option_but_never_a_card_or_a_revision():
    def refusing(subject):
        return [Gap("No.", "unsupported") if "bad" in subject.model.options else Held()]

    kept = {"tensor_parallel_size": 2, "revision": "old", "good": 1}
    found, tried = mend(Stage("engine", refusing, needs=()), **kept, bad=1)
    assert (found.cell.model.options, len(tried)) == (kept, 2)


def test_the_search_is_bounded():
    found, tried = mend(needing("a", [f"useless{n}" for n in range(2 * MAX_TRIES)]))
    assert (found, len(tried)) == (None, MAX_TRIES)


def test_a_second_error_that_turns_into_a_gap_is_not_mended():
    def values(subject):
        return [Gap("Not read.") if subject.model.options else fault("NaN")]

    found, tried = mend(needing("a"), Stage("values", values, needs=(), runs_after_errors=True))
    assert (found, len(tried)) == (None, 1)


def test_a_fault_that_an_earlier_stage_could_not_see_before_is_followed():
    def blind(subject):
        if "later" not in subject.model.options:
            return [Gap("It could not be run.")]
        return needing("earlier").run(subject)

    found, _ = mend(Stage("earlier", blind, needs=()), needing("later"))
    assert [step.stage for step in found.steps] == ["later", "earlier"]
