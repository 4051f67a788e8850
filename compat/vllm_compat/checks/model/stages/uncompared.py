"""What can be shown of a model that vLLM has and transformers lacks: it loads, and it runs."""

import math
from collections.abc import Iterator

from vllm_compat.checks.fault import Fault
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Untested
from vllm_compat_worker.comparing import flatten
from ..answers import Answer, Gap, Held, held_in
from ..miniature.folder import untrusted_code
from ..miniature.trial import NO_REFERENCE, Trial
from ..stage import Subject


def applies(trial: Trial) -> bool:
    """Return whether the release's own code ran a model for which no right answer can be had."""
    files = trial.files
    is_native = trial.model.architecture in trial.release["architectures"]
    is_native = is_native and trial.choices.get("implementation") != "transformers"
    is_whole = not (trial.model.own_adapter or trial.model.variant)
    return files.is_unknown and is_native and is_whole and not untrusted_code(files, None)


def judge(subject: Subject) -> Iterator[Answer]:
    """Yield a partial pass in place of the comparison, or raise `Untested`."""
    trial, why = subject.trial, subject.trial.files.no_reference
    unchecked = f"Nothing checks its results: {why}. {NO_REFERENCE}"
    answers = [*trial.answers, *(a for r in trial.long_runs for a in r.report.get("answers", ()))]
    # Without a reference, neither can be told from a fault of our config or of a stand-in.
    if crash := next((run.crash for run in trial.long_runs if run.crash), None):
        raise Untested(f"The engine runs short prompts, and then stops ({crash}). {unchecked}")
    if not all(math.isfinite(value) for one in answers for value in flatten(one["values"])):
        raise Untested(f"The engine runs, and some results are not finite. {unchecked}")
    if not subject.weights:
        if isinstance(built := subject.full.layer_settings({}), Crash):
            raise Untested(f"A miniature runs, and the whole is not built ({built}). {unchecked}")
        yield Held(name="full-size-build")
    elif not held_in(subject.answers["full-size-load"]):
        raise Untested(f"A miniature runs, and its weights were not loaded. {unchecked}")
    elif any(isinstance(answer, Fault) for answer in subject.answers["full-size-load"]):
        # A tensor that is missing or left over is only a warning where transformers cannot confirm it.
        raise Untested(f"A miniature runs, and the load of its weights is in doubt. {unchecked}")
    yield Held("The engine runs, and nothing checks its results.", name="uncompared-run")
    yield Gap(unchecked)
