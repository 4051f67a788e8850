"""Send pooling requests one at a time, and tell what is wrong with each answer."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from vllm_compat.checks import blame
from vllm_compat.core.crash import Crash
from vllm_compat.runtime.workers import Job
from vllm_compat_worker import protocol
from vllm_compat_worker.comparing import RightAnswer
from vllm_compat_worker.protocol import LLM, Call
from .pooling_modes import pooling_modes
from .tolerances import relative_tolerance
from .trial import POOLING_TASKS, Trial

# `PoolingParams` fields, with "task" among them. None is a request without any.
Request = dict[str, Any] | None


@dataclass(frozen=True)
class Fault:
    """What is wrong with one answer. Faults with one cause compare equal."""

    cause: object
    sentence: str = field(compare=False)
    crash: Crash | None = field(default=None, compare=False)


class Sender(contextlib.ExitStack):
    """Sends requests to an engine, and starts a new one whenever a request has killed the last."""

    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self.trial = trial
        self._job: Job | None = None
        model, first = trial.subject.model, trial.answers[0]
        (output,) = trial.reference_outputs([first])
        self.fields, offered = self._engine().call(protocol.describe_requests(LLM))
        wanted = POOLING_TASKS[model.kind]
        self.task = next((task for task in wanted if task in offered), wanted[0])
        modes, allowed = pooling_modes(model), relative_tolerance(trial.options["dtype"])
        self.right = RightAnswer(model.kind, self.fields, modes, allowed, first["values"], output)

    def call_for(self, request: Request) -> Call[Any]:
        params = None if request is None else dict(request)
        task = params.pop("task", self.task) if params else self.task
        return protocol.send_request(LLM, self.trial.prompts[0], task, params)

    def send(self, request: Request) -> Fault | Crash | None:
        """Return a fault; a clear refusal; or None, for a right answer."""
        job, call = self._engine(), self.call_for(request)
        try:
            got = job.call(call)
        except Crash as crash:
            return self._judge_crash(job, crash)
        if call.arguments["task"] != self.task:
            return None
        problem = self.right.problem(call.arguments["params"] or {}, got)
        return Fault(*problem) if problem else None

    def _engine(self) -> Job:
        if self._job is None or not self._job.is_alive:
            self._job = self.enter_context(self.trial.engine())
        return self._job

    def _judge_crash(self, job: Job, crash: Crash) -> Fault | Crash:
        blame.rule_out_own_trouble(crash)
        lives = job.is_alive and self._still_answers(job)
        if not lives:
            job.end()
        is_our_limit = job.worker.device == "cpu" and blame.is_cpu_limit(crash)
        if is_our_limit or (lives and crash.is_refusal):
            return crash
        sentence = "fails with an error that does not say why" if lives else "kills the engine"
        return Fault(crash.cause, sentence, crash)

    def _still_answers(self, job: Job) -> bool:
        try:
            job.call(self.call_for(None))
        except Crash:
            return False
        return True
