"""The one place where the model checks catch a crash.

Whatever a stage does with a crash, two things are settled here first. A bug of ours, or a machine
that has run out of something, is raised as such. And a hang or a death is taken for an answer only
where the stage says that the step is the release's own.
"""

from dataclasses import dataclass
from typing import Any, TypeVar

from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Untested
from vllm_compat.runtime.workers import Job
from vllm_compat_worker.protocol import Call
from . import blame

T = TypeVar("T")
# The rule of a gap that a hang, a death or the network left. Such a gap is worth another run.
NO_ANSWER = "no-answer"
OWN_TROUBLE = (
    blame.gpu_out_of_memory,
    blame.exhausted_machine,
    blame.stand_in_bug,
    blame.worker_bug,
)


@dataclass
class Attempt:
    """A `with` block of calls to probes. Afterwards `crash` has what stopped it, if anything did."""

    # Whether the block runs the release as a user would, so that a hang or a death is its result.
    is_under_test: bool = False
    crash: Crash | None = None

    def __enter__(self) -> "Attempt":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Crash):
            return False
        self.crash = _not_ours(error.with_traceback(None))
        if error.ending and not self.is_under_test:
            advice = "try a longer --timeout" if error.ending == "timeout" else "run it again"
            raise Untested(f"A step of the check did not end ({error}); {advice}.", NO_ANSWER)
        return True


def ask(job: Job, call: Call[T], *, is_under_test: bool = False) -> T | Crash:
    """Call one probe in an `Attempt`, and return its answer or its crash."""
    with Attempt(is_under_test) as attempt:
        return job.call(call)
    assert attempt.crash is not None
    return attempt.crash


def reported(crash: dict[str, Any] | None) -> Crash | None:
    """Return the crash that a probe caught and put into its answer, unless it is our own trouble."""
    return _not_ours(Crash.from_json(crash)) if crash else None


def _not_ours(crash: Crash) -> Crash:
    blame.apply(OWN_TROUBLE, blame.Failure(crash, ""))
    return crash
