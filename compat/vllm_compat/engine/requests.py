"""Send pooling requests one at a time, and tell what is wrong with each answer."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any

from ..crash import Crash
from ..workers import Job
from . import blame, numbers, pooled
from .trial import POOLING_TASKS, Trial

# `PoolingParams` fields, with "task" among them. None is a request without any.
Request = dict[str, Any] | None
# The names under which releases switch the last step, and the kinds of model that each is for.
SWITCHES = {
    "normalize": ("embed",),
    "activation": ("classify",),
    "softmax": ("token-scores",),
    "use_activation": ("embed", "classify", "token-scores"),
}


@dataclass(frozen=True)
class Fault:
    """Faults with one cause compare equal."""

    cause: object
    sentence: str = field(compare=False)
    crash: Crash | None = field(default=None, compare=False)
    # Code that asserts what should hold of `got`.
    check: str = field(default="", compare=False)


class Sender(contextlib.ExitStack):
    """Starts a new engine whenever a request has killed the last."""

    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self.trial, self.kind = trial, trial.subject.model.kind
        self.prompt, self.usual = trial.prompts[0], trial.answers[0]
        self.raw = self._raw_reference()
        self._job: Job | None = None
        described = self._engine().call("pooling.describe_requests")
        self.fields: list[str] = described["fields"]
        self.offered: list[str] = described["offered"]
        wanted = POOLING_TASKS[self.kind]
        self.task = next((task for task in wanted if task in self.offered), wanted[0])

    def _raw_reference(self) -> list[Any]:
        """The results that count as having no activation."""
        (output,) = self.trial.reference_outputs([{"prompt": self.prompt}])
        if self.kind != "embed":
            return [output]
        return [
            pooled.POOLERS[mode](output) for mode in pooled.pooling_modes(self.trial.subject.model)
        ]

    def _engine(self) -> Job:
        if self._job is None or not self._job.is_alive:
            self._job = self.enter_context(self.trial.engine())
        return self._job

    def arguments(self, request: Request) -> tuple[str, Request]:
        """The task, and the other fields."""
        if request is None:
            return self.task, None
        return request.get("task", self.task), {k: v for k, v in request.items() if k != "task"}

    def send(self, request: Request) -> Fault | Crash | None:
        """A fault; a clear refusal; or None, for a right answer."""
        job, (task, params) = self._engine(), self.arguments(request)
        try:
            got = job.call("pooling.send", prompt=self.prompt, task=task, params=params)
        except Crash as crash:
            return self._judge_crash(job, crash)
        return self._judge_answer(params or {}, got) if task == self.task else None

    def _judge_crash(self, job: Job, crash: Crash) -> Fault | Crash:
        blame.rule_out_exhaustion(crash)
        lives = job.is_alive and self._still_answers(job)
        if not lives:
            job.end()
        if (lives and crash.is_refusal) or (
            job.worker.device == "cpu" and blame.is_cpu_limit(crash)
        ):
            return crash
        sentence = "fails with an error that does not say why" if lives else "kills the engine"
        return Fault(crash.cause, sentence, crash)

    def _still_answers(self, job: Job) -> bool:
        try:
            job.call("pooling.send", prompt=self.prompt, task=self.task, params=None)
        except Crash:
            return False
        return True

    def _judge_answer(self, params: dict[str, Any], got: Any) -> Fault | None:
        width, wanted = numbers.shape(got)[-1:], params.get("dimensions")
        if wanted is not None and width != (wanted,):
            is_usual = numbers.shape(got) == numbers.shape(self.usual)
            sentence = (
                "is answered as if it had no dimensions"
                if is_usual
                else "gets a result of another width"
            )
            return Fault(
                ("dimensions", is_usual),
                sentence,
                check=f"right = got.shape[-1:] == ({wanted!r},)\n",
            )
        switches = [name for name in SWITCHES if params.get(name) is not None]
        if params.keys() - {"dimensions", *SWITCHES} or len(switches) > 1:
            return None  # We do not know what these should do.
        if switches and not self._applies(switches[0]):
            return None
        if not switches:
            return self._same_direction(got) if wanted else self._unchanged(got)
        name = switches[0]
        if params[name] is False and not any(
            self._near(got, _cut(raw, wanted)) for raw in self.raw
        ):
            check = f"right = any(torch.allclose(got.flatten(), x[..., :{wanted}].flatten(), atol=0.1) for x in raw)\n"
            return Fault(
                (name, False), f"does not switch the last step off with {name}", check=check
            )
        if params[name] is True and self.kind == "embed" and abs(math.hypot(*got) - 1) > 0.02:
            check = "right = abs(got.norm() - 1) < 0.02\n"
            return Fault((name, True), f"is not normalised in spite of {name}", check=check)
        return None

    def _applies(self, switch: str) -> bool:
        """While a release has both names, embeddings go by the older."""
        is_shadowed = self.kind == "embed" and switch != "normalize" and "normalize" in self.fields
        return self.kind in SWITCHES[switch] and not is_shadowed

    def _unchanged(self, got: Any) -> Fault | None:
        if self._near(got, self.usual):
            return None
        check = "right = got.shape == usual.shape and torch.allclose(got, usual, atol=0.01)\n"
        return Fault("changed", "changes the result, though it asks for nothing", check=check)

    def _same_direction(self, got: list[float]) -> Fault | None:
        if self.kind != "embed" or self._near(
            *map(pooled.direction, (got, self.usual[: len(got)]))
        ):
            return None
        check = "right = torch.cosine_similarity(got, usual[: len(got)], 0) > 0.99\n"
        return Fault("cut", "gets something other than the start of the embedding", check=check)

    def _near(self, got: Any, expected: Any) -> bool:
        size = max(1, *map(abs, numbers.flatten(expected)))
        is_half = self.trial.options["dtype"] in numbers.HALF_NAMES
        allowed = max(numbers.HALF_TOLERANCES.values()) if is_half else numbers.FLOAT32_TOLERANCE
        return numbers.largest_gap(got, expected) <= allowed * size


def _cut(values: list[Any], width: int | None) -> list[Any]:
    return values[:width] if len(numbers.shape(values)) == 1 else [row[:width] for row in values]
