"""A crash in a running engine: the load and pooling checks, with the client if we can drive it."""

from collections.abc import Iterator
from typing import Any

from vllm_compat.core.results import SEVERITIES
from vllm_compat.inputs.parsers import FLAGS
from vllm_compat.inputs.server_options import as_flag
from vllm_compat.run.session import Judged
from .. import matching, models
from ..answer import Answer, Fix, Group
from ..callers import callers
from ..case import Case
from ..error_messages import gist
from ..reading.tracebacks import Error, Failure
from ..sentences import sentence
from . import runs

CHECKS = ["load", "pooling"]


def answer(case: Case, failure: Failure) -> Answer | None:
    client = next((caller.source for caller in callers(case, failure, only_runnable=True)), None)
    is_in_engine = failure.within("vllm", "transformers") or _is_bare(failure)
    if not (is_in_engine or client) or not runs.releases(case):
        return None
    model = models.choose(case, failure)
    if model.is_stand_in and not _has_something_to_match(failure):
        return None
    tried: list[Judged] = []
    for group in _groups(case, failure, model, client):
        cells = case.attempt(group)
        if result := _reproduced(case, failure, group, cells):
            return result
        tried += cells
    if not (model.is_on_hub or case.report.has_config):
        case.account.ask(sentence("ask-config"))
    return runs.unmatched(case, failure, tried, model.is_faithful, model.is_on_hub)


def confirmed(case: Case, failure: Failure, read: Answer) -> Answer:
    """Run what the sources explain, where the reporter's own model and release are at hand."""
    release = case.releases.runnable("vllm")
    if not (case.may_run and release and any(models.on_hub(case))):
        return read
    group = group_for(case, release, models.choose(case, failure), None)
    if ran := _reproduced(case, failure, group, case.attempt(group, keep=False)):
        read.verdict, read.evidence, read.groups = ran.verdict, ran.evidence, ran.groups
        read.finding, read.fix = ran.finding or read.finding, ran.fix or read.fix
    return read


def drive(case: Case, failure: Failure, client: str, release: str) -> Answer | None:
    group = group_for(case, release, models.choose(case, failure), client)
    return _reproduced(case, failure, group, case.attempt(group))


def _is_bare(failure: Failure) -> bool:
    return not (matching.library_frames(failure.frames) or failure.is_raised_by_reporter)


def _has_something_to_match(failure: Failure) -> bool:
    """Return whether a run could confirm the failure, and so is worth installing a release for."""
    if failure.error is None:
        return len(matching.library_frames(failure.frames)) > 1
    return bool(failure.within("vllm", "transformers")) or matching.is_telling(failure.error)


def group_for(case: Case, release: str, model: models.Choice, client: str | None) -> Group:
    clients = {"clients": client} if client else {}
    axes = {"models": [model.entry], **clients, **model.axes}
    return {**runs.environment(case, release), **axes, "checks": CHECKS}


def _groups(
    case: Case, failure: Failure, model: models.Choice, client: str | None
) -> Iterator[Group]:
    in_server = any("entrypoints/openai" in frame.file for frame in failure.frames)
    for release in runs.releases(case):
        yield group_for(case, release, model, client)
        if parsers := _parsers(case, failure) if model.is_on_hub else None:
            yield {**group_for(case, release, model, None), **parsers, "checks": "tools"}
        if not client and (in_server or case.report.uses_server):
            yield group_for(case, release, model, "openai")


def _parsers(case: Case, failure: Failure) -> Group:
    if not any("parser" in frame.file for frame in failure.within("vllm")):
        return {}
    given = {f"{kind}_parsers": case.report.flags.get(flag) for kind, flag in FLAGS.items()}
    return {key: name for key, name in given.items() if name}


def _reproduced(case: Case, failure: Failure, group: Group, cells: list[Judged]) -> Answer | None:
    matches = runs.same_crashes(failure, cells)
    if not matches:
        return _refused(case, failure, group, cells)
    # A plain engine may show the same crash as a warning; the client's cell says whose it is.
    judged, finding = min(
        matches, key=lambda m: (SEVERITIES.index(m[1].severity), m[0].result.client is not None)
    )
    result = runs.of_finding(case, failure, group, judged, finding)
    result.fix = result.fix or Fix.of_check(_fix_of_model(cells))
    if (finding.code, finding.severity) == ("pooling.crash", "warning"):
        # The check only warns, since the request is one that vLLM should have turned down.
        result.layer = "client"
        result.cause += sentence("caller-must-stop")
    return result


def _fix_of_model(cells: list[Judged]) -> dict[str, Any] | None:
    """Return how to get right results from this model, where the crash came from a wrong request."""
    findings = (f for judged in cells for f in judged.outcome.findings)
    return next((f.fix for f in findings if f.fix and f.code == "pooling.wrong-result"), None)


def _refused(case: Case, failure: Failure, group: Group, cells: list[Judged]) -> Answer | None:
    """Return the answer if a cell is `unsupported`, which has no finding, with the reported error."""
    if not (failure.error and matching.is_telling(failure.error)):
        return None
    for judged in (judged for judged in cells if judged.result.status == "unsupported"):
        if matching.is_same_error(failure.error, Error.from_line(judged.result.reason)):
            who = f"vLLM {judged.result.vllm}"
            cause = sentence("refuses", who=who, message=gist(failure.error.message))
            result = Answer("reproduced", cause, "vllm", failure)
            fix = judged.result.details.get("fix") or {}
            if fix.get("verified"):
                flags = "`, `".join(map(as_flag, fix["left_out"]))
                result.fix = Fix(sentence("leave-out", flag=flags), {"verified": True})
            return runs.with_evidence(case, group, judged, result)
    return None
