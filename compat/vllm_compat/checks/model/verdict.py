"""Turn the answers of the stages into a cell's outcome. Nothing here runs anything."""

from collections.abc import Iterator

from vllm_compat.checks.attempt import NO_ANSWER
from vllm_compat.checks.base import HINDERED
from vllm_compat.checks.fault import Fault
from vllm_compat.core.results import COVERAGE, Outcome
from .answers import Answer, Answers, Gap, Held, Note, errors_in, held_in

# Where there is no error, the first of these that a gap has is the cell's status.
NO_VERDICT = ("error", "unsupported", "untested")
# These hold in nearly every cell, and would crowd out what tells one pass from another.
NOT_LISTED = ("files", "config-keys", "vocabulary", "requests", "client")
# This is news only where the results could not be compared.
LISTED_IF_UNTESTED = "engine-run"


def verdict(answers: Answers) -> Outcome:
    """Return the outcome. It is a pass only if every stage answered, and at least one held."""
    said = [answer for of_stage in answers.values() for answer in of_stage]
    gaps = list(_gaps(answers))
    outcome = Outcome("pass", "", details={"notes": []})
    for answer in said:
        if isinstance(answer, Fault):
            answer.report(outcome)
        elif isinstance(answer, Note):
            outcome.details.update(answer.details)
            outcome.details["notes"] += [answer.text] if answer.text else []
    for gap in gaps:
        outcome.add_gap(str(gap.name), gap.reason)
        if gap.rule == NO_ANSWER or gap.status == "error":
            outcome.details[HINDERED] = True
    outcome.status, outcome.reason, rule = _decision(answers, said, gaps)
    if rule:
        outcome.details["blame"] = rule
    outcome.covered = _covered(answers, outcome.status)
    if outcome.status == "untested" and outcome.covered:
        outcome.reason += f" What held: {'; '.join(COVERAGE.get(n, n) for n in outcome.covered)}."
    return outcome


def _decision(answers: Answers, said: list[Answer], gaps: list[Gap]) -> tuple[str, str, str | None]:
    """Return the status, the reason, and the rule of blame that decided."""
    for fault in errors_in(said):
        crash = f" ({fault.crash})" if fault.crash else ""
        return "fail", f"{fault.message}{crash}", fault.rule
    for status in NO_VERDICT:
        # What stops an early stage often stops the engine too, and there it is explained best.
        for gap in reversed(gaps):
            if gap.status == status:
                return status, gap.reason, gap.rule
    for stage, of_stage in answers.items():
        if all(isinstance(answer, Note | Fault) for answer in of_stage):
            return "untested", f"The stage {stage} gave no answer.", None
    if not (held := held_in(said)):
        return "untested", "Nothing about this model could be checked.", None
    sentences = [answer.sentence for answer in held if answer.sentence]
    return "pass", " ".join(sentences) or "The engine starts.", None


def _gaps(answers: Answers) -> Iterator[Gap]:
    """Yield every gap, with its name filled in."""
    for stage, of_stage in answers.items():
        for answer in of_stage:
            if isinstance(answer, Gap):
                yield Gap(answer.reason, answer.status, answer.name or stage, answer.rule)
            elif isinstance(answer, Fault) and not answer.is_error:
                if answer.crash and answer.crash.ending:
                    reason = f"A step ended without an answer ({answer.crash})."
                    yield Gap(reason, name=stage, rule=NO_ANSWER)


def _covered(answers: Answers, status: str) -> list[str]:
    """Return the names of all that was checked, whether it held or showed an error."""
    names = []
    for stage, of_stage in answers.items():
        names += [answer.name or stage for answer in of_stage if isinstance(answer, Held)]
        names += [stage] if errors_in(of_stage) else []
    listed = [n for n in dict.fromkeys(names) if n not in (*NOT_LISTED, LISTED_IF_UNTESTED)]
    has_run = LISTED_IF_UNTESTED in names and "arithmetic" not in names and status == "untested"
    return [*listed, LISTED_IF_UNTESTED] if has_run else listed
