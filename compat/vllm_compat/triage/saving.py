"""Save an answer: the matrix, the reply, and the `triage` object of `results.json`."""

from typing import Any

from vllm_compat.core.results import Results
from . import reply
from .answer import Answer
from .case import Case
from .folder import MATRIX_FILE, REPLY_FILE, matrix_text
from .investigation import groups_to_keep


def save(case: Case, answer: Answer) -> tuple[Results, str]:
    """Write the files, and return the results and the reply."""
    text = reply.render(answer, case.account, case.report.is_chinese)
    case.output.triage = _as_json(case, answer)
    results = case.output.save()
    case.folder.write(MATRIX_FILE, matrix_text(*groups_to_keep(case, answer)))
    case.folder.write(REPLY_FILE, text)
    return results, text


def _as_json(case: Case, answer: Answer) -> dict[str, Any]:
    failure, finding = answer.failure, answer.finding
    error = (failure and failure.error) or (finding and finding.error)
    return {
        "packages": case.account.packages,
        "verdict": answer.verdict,
        "cause": answer.cause.en,
        "layer": answer.layer,
        "error": str(error) if error else None,
        "finding": finding.id if finding else None,
        "affected": answer.affected,
        "fix": answer.fix and {**answer.fix.details, "summary": answer.fix.summary.en},
        "questions": [question.en for question in case.account.questions],
        **case.account.notes,
    }
