"""Each pooling request is answered rightly or refused clearly."""

import json
from typing import Any

from vllm_compat.checks import blame
from vllm_compat.checks.generation import draw
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Unsupported, nearest
from vllm_compat.core.results import Finding, Outcome
from vllm_compat_worker.comparing import SWITCHES, shape
from .engine.requests import Fault, Request, Sender
from .engine.trial import Trial
from .scripts import engine_scripts

# Every task that a release has had. One that the engine does not offer should be refused.
TASKS = ("embed", "classify", "score", "encode", "token_embed", "token_classify")
# Each fault may cost an engine, and many requests share a few causes.
MAX_CRASHES = 4


def send_the_users(trial: Trial, outcome: Outcome) -> None:
    """Send the requests that the matrix names. A fault in one of these fails the cell."""
    if not trial.subject.model.requests:
        return
    with Sender(trial) as sender:
        for request in trial.subject.model.requests:
            for name in request.keys() - set(sender.fields):
                hint = f" (it has {match!r})" if (match := nearest(name, sender.fields)) else ""
                raise Unsupported(f"This release's PoolingParams has no {name!r}{hint}.")
            answer = sender.send(request)
            if isinstance(answer, Crash):
                blame.rule_out_machine(answer, trial.worker.device)
                why = answer.summary.replace(str(trial.subject.folder), trial.subject.model.source)
                raise Unsupported(f"The release refuses {_spelt(request)}: {why}")
            if answer:
                _report(sender, request, answer, "error", outcome)


def explore(trial: Trial, outcome: Outcome) -> None:
    if outcome.status != "pass":  # Without a right answer, no other can be judged.
        return
    with Sender(trial) as sender:
        requests: list[Request] = [
            None,
            *draw("model.engine.request_space", json.dumps(_choices(sender))),
        ]
        seen: dict[Fault, dict[str, Any]] = {}
        for request in requests:
            if sum(fault.crash is not None for fault in seen) >= MAX_CRASHES:
                break
            if request and any(
                known and known.items() <= request.items() for known in seen.values()
            ):
                continue
            if isinstance(fault := sender.send(request), Fault) and fault not in seen:
                smallest = _shrink(sender, request, fault)
                seen[fault] = smallest or {}
                _report(sender, smallest, fault, "warning", outcome)
    outcome.details["requests"] = len(requests)


def _choices(sender: Sender) -> dict[str, list[Any]]:
    choices: dict[str, list[Any]] = {name: [False, True] for name in SWITCHES}
    width = (1, *shape(sender.right.usual))[-1]  # A lone score may come bare.
    choices["dimensions"] = sorted({0, max(width // 2, 1), width + 1})
    choices["task"] = [task for task in TASKS if task != sender.task]
    return {name: values for name, values in choices.items() if name in sender.fields}


def _shrink(sender: Sender, request: Request, fault: Fault) -> Request:
    for name in list(request or ()):
        assert request is not None
        smaller = {key: value for key, value in request.items() if key != name}
        if smaller and sender.send(smaller) == fault:
            request = smaller
    return request


def _report(
    sender: Sender, request: Request, fault: Fault, severity: str, outcome: Outcome
) -> None:
    message = f"A request with {_spelt(request)} {fault.sentence}."
    if fault.crash:
        finding = fault.crash.as_finding("pooling.crash", severity, "vllm", message)
    else:
        error = engine_scripts.WRONG_ANSWER
        finding = Finding.of(
            "pooling.wrong-result", fault.cause, severity, "vllm", message=message, error=error
        )
    finding.name = min(request) if request else None
    finding.details["request"] = request
    outcome.add(finding)
    script = engine_scripts.for_pooling_request(sender, sender.call_for(request), fault.crash)
    script.attach(finding, outcome)


def _spelt(request: Request) -> str:
    if request is None:
        return "no PoolingParams"
    return f"PoolingParams({', '.join(f'{name}={value!r}' for name, value in request.items())})"
