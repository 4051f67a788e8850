"""Each request to a pooling model is answered rightly, or refused clearly by an engine that lives on."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vllm_compat.checks import blame
from vllm_compat.checks.attempt import NO_ANSWER, Attempt, ask
from vllm_compat.checks.fault import Fault
from vllm_compat.checks.generation import draw
from vllm_compat.checks.script import Script, assertion, indent, literal
from vllm_compat.checks.shrinking import shrink
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Unsupported, nearest
from vllm_compat.runtime.workers import Job
from vllm_compat_worker import protocol
from vllm_compat_worker.comparing import SWITCHES, RightAnswer, shape
from vllm_compat_worker.protocol import LLM, Call
from ..answers import Answer, Gap, Held, Note, deciding_gaps_in, is_clear
from ..miniature.reference import has_plain_pooling, pooling_modes
from ..miniature.scripts import in_reference, starting, with_model
from ..miniature.tolerance import relative_tolerance
from ..miniature.trial import POOLING_TASKS, Trial
from ..stage import Stage, Subject
from .engine import guesses

# `PoolingParams` fields, with "task" among them. None is a request without any.
Request = dict[str, Any] | None
# Every task that a release has had. One that the engine does not offer should be refused.
TASKS = ("embed", "classify", "score", "encode", "token_embed", "token_classify")
# Each fault may cost an engine, and many requests share a few causes.
MAX_CRASHES = 4
MAX_SHRINKING_TRIES = 16
WRONG_ANSWER = "AssertionError: the answer is not what the request asks for"


def run(subject: Subject) -> Iterator[Answer]:
    trial, usual = subject.trial, subject.answers["arithmetic"]
    if trial.crash or deciding_gaps_in(usual):  # That has decided the cell.
        return
    if trial.files.no_reference:
        reason = "Without a right answer, only a plain request was sent."
        yield Gap(reason, "untested" if trial.model.requests else None)
        return
    if trial.model.requests or is_clear(usual):
        with Sender(trial) as sender:
            yield from _send_the_users(subject, sender)
            if is_clear(usual):  # Without a right answer, no other can be judged.
                yield from _explore(sender)
            yield from sender.gaps
    yield from _send_generation_request(trial)
    yield Held()


class Sender(contextlib.ExitStack):
    """Sends requests to an engine, and starts a new one whenever a request has killed the last."""

    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self.trial, kind, first = trial, trial.model.kind, trial.answers[0]
        self._job: Job | None = None
        self.gaps: list[Gap] = []
        (output,) = trial.ask_reference(trial.outputs_call([first]))
        self.fields, offered = self._engine().call(protocol.describe_requests(LLM))
        self.task = next((t for t in POOLING_TASKS[kind] if t in offered), POOLING_TASKS[kind][0])
        modes = pooling_modes(trial.model) if has_plain_pooling(trial.model) else []
        allowed = relative_tolerance(trial)
        self.right = RightAnswer(kind, self.fields, modes, allowed, first["values"], output)

    def send(self, request: Request) -> Fault[None] | Crash | None:
        """Return a fault, which is a warning; a clear refusal; or None, for a right answer."""
        job, call = self._engine(), self._call_for(request)
        got = ask(job, call, is_under_test=True)
        if not isinstance(got, Crash):
            is_usual_task = call.arguments["task"] == self.task
            problem = is_usual_task and self.right.problem(call.arguments["params"] or {}, got)
            return self._fault(request, *problem) if problem else None
        after = ask(job, self._call_for(None), is_under_test=True) if job.is_alive else got
        if isinstance(after, Crash) and after.ending and after is not got:
            reason = f"After {_spelt(request)}, a plain request did not end ({after})."
            self.gaps.append(Gap(reason, rule=NO_ANSWER))
        lives = not isinstance(after, Crash)
        if not lives:
            job.end()
        if _is_our_limit(self.trial, got) or (lives and got.is_refusal):
            return got
        what = "fails with an error that does not say why" if lives else "kills the engine"
        return self._fault(request, got.cause, what, got)

    def _engine(self) -> Job:
        if self._job is None or not self._job.is_alive:
            self._job = self.enter_context(self.trial.engine())
        return self._job

    def _call_for(self, request: Request) -> Call[Any]:
        params = None if request is None else dict(request)
        task = params.pop("task", self.task) if params else self.task
        return protocol.send_request(LLM, self.trial.prompts[0], task, params)

    def _fault(
        self, request: Request, cause: object, what: str, crash: Crash | None = None
    ) -> Fault[None]:
        return Fault(
            "pooling.crash" if crash else "pooling.wrong-result",
            cause,
            f"A request with {_spelt(request)} {what}.",
            "warning",
            name=min(request) if request else None,
            crash=crash,
            error=None if crash else WRONG_ANSWER,
            script=self._script(self._call_for(request), crash),
            details={"request": request},
        )

    def _script(self, call: Call[Any], crash: Crash | None) -> Script:
        """Return a script that sends one request, and passes on a right answer or a clear refusal."""
        trial, right = self.trial, self.right
        script = with_model(trial, with_tokenizer=bool(crash and crash.involves_tokenizer))
        lines = [*starting(script, trial), f"prompt = {literal(call.arguments['prompt'])}"]
        sending = f"got = {script.call(call, show=True, prompt='prompt')}"
        if crash:
            return script.add(*lines, _unless_refused(sending, crash), ending_in=crash)
        terms = ", ".join(map(literal, (right.kind, right.fields, right.modes, right.tolerance)))
        params = literal(call.arguments["params"] or {})
        return script.add(
            *lines,
            f"(usual,) = {script.call(trial.ask_call([]), prompts='[prompt]')}",
            _unless_refused(sending, None),
            f"(output,) = {in_reference(script, trial, trial.outputs_call([]), inputs='[usual]')}",
            f'right = RightAnswer({terms}, usual["values"], output)',
            assertion(f"not right.problem({params}, got)", WRONG_ANSWER),
        )


def _send_the_users(subject: Subject, sender: Sender) -> Iterator[Fault[None]]:
    """Send the requests that the matrix names. A fault in one of these is an error."""
    for request in subject.model.requests:
        for name in request.keys() - set(sender.fields):
            hint = f" (it has {match!r})" if (match := nearest(name, sender.fields)) else ""
            raise Unsupported(f"This release's PoolingParams has no {name!r}{hint}.")
        answer = sender.send(request)
        if isinstance(answer, Crash):
            blame.rule_out_machine(answer, sender.trial.device)
            sender.trial.hide_folder(answer)
            raise Unsupported(f"The release refuses {_spelt(request)}: {answer}")
        if answer:
            yield replace(answer, severity="error", changes=guesses(subject))


def _explore(sender: Sender) -> Iterator[Answer]:
    """Send requests that are drawn from the release's own fields, and shrink each that fails."""
    choices: dict[str, list[Any]] = {name: [False, True] for name in SWITCHES}
    width = (1, *shape(sender.right.usual))[-1]  # A lone score may come bare.
    choices["dimensions"] = sorted({0, max(width // 2, 1), width + 1})
    choices["task"] = [task for task in TASKS if task != sender.task]
    offered = {name: values for name, values in choices.items() if name in sender.fields}
    requests: list[Request] = [None, *draw("model.stages.request_space", json.dumps(offered))]
    yield Note(details={"requests": len(requests)})
    seen: dict[Fault[None], dict[str, Any]] = {}
    for request in requests:
        if sum(fault.crash is not None for fault in seen) >= MAX_CRASHES:
            yield Gap(f"After {MAX_CRASHES} crashes, the other requests were not sent.")
            return
        if request and any(known and known.items() <= request.items() for known in seen.values()):
            continue
        if isinstance(fault := sender.send(request), Fault) and fault not in seen:
            smallest, fault = _shrunk(sender, request, fault)
            seen[fault] = smallest or {}
            yield fault


def _shrunk(sender: Sender, request: Request, fault: Fault[None]) -> tuple[Request, Fault[None]]:
    def without_a_field(fields: Request) -> Iterator[Request]:
        if fields and len(fields) > 1:
            yield from ({k: v for k, v in fields.items() if k != name} for name in fields)

    def same_fault(smaller: Request) -> Fault[None] | None:
        found = sender.send(smaller)
        return found if isinstance(found, Fault) and found == fault else None

    return shrink(request, fault, without_a_field, same_fault, MAX_SHRINKING_TRIES)


def _send_generation_request(trial: Trial) -> Iterator[Fault[None]]:
    """Clients that hold an engine do this by mistake, and should get a clear refusal."""
    submit, is_accepted = protocol.submit_generation(LLM, trial.prompts[0]), False
    with trial.engine() as job, Attempt(is_under_test=True) as attempt:
        job.call(submit)
        is_accepted = True
        job.call(protocol.finish_requests(LLM))
    crash = attempt.crash
    if crash is None or (crash.is_refusal and not is_accepted) or _is_our_limit(trial, crash):
        return
    script = with_model(trial, with_tokenizer=crash.involves_tokenizer)
    script.add(
        *starting(script, trial),
        _unless_refused(script.call(submit, show=True), crash),
        script.call(protocol.finish_requests(LLM)),
        ending_in=crash,
    )
    message = (
        "A generation request to this pooling model crashes inside the engine instead of "
        "being refused, so a client that sends one gets no clear error."
    )
    yield Fault.of_crash("pooling.crash", crash, message, severity="warning", script=script)


def _is_our_limit(trial: Trial, crash: Crash) -> bool:
    blame.apply(blame.MACHINE, blame.Failure(crash, trial.device))
    return trial.device == "cpu" and blame.is_cpu_limit(crash)


def _unless_refused(code: str, crash: Crash | None) -> str:
    handler = 'print("Refused clearly:", error)\nsys.exit(0)'
    if crash:
        kind = crash.type.rpartition(".")[2]
        handler = f"if type(error).__name__ == {kind!r}:\n    raise\n{handler}"
    return f"try:\n{indent(code)}\nexcept Exception as error:\n{indent(handler)}"


def _spelt(request: Request) -> str:
    if request is None:
        return "no PoolingParams"
    return f"PoolingParams({', '.join(f'{name}={value!r}' for name, value in request.items())})"


STAGE = Stage(
    "requests",
    run,
    applies=lambda subject: subject.is_direct("pooling") and subject.model.kind != "generate",
    needs=("engine-run",),
    runs_after_errors=True,
)
