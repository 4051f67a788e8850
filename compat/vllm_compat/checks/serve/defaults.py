"""The defaults that differ between two releases, for the options that a command leaves unset."""

from vllm_compat.checks import blame
from vllm_compat.checks.context import Context
from vllm_compat.checks.workspace import Workspace
from vllm_compat.core import cache
from vllm_compat.core.errors import Killed, NoVerdict, Unsupported
from vllm_compat.core.files import digest
from vllm_compat.core.results import Outcome
from vllm_compat.inputs.flag_defaults import meaning_of
from vllm_compat.inputs.server_options import as_name
from vllm_compat.matrix.cells import Cell
from vllm_compat.runtime.environments.environment import Request
from vllm_compat_worker import protocol
from vllm_compat_worker.protocol import MODULE, SERVE, Json
from .parser import job_in
from .review import Review

OUR_BUGS = [blame.name_of(rule) for rule in (blame.worker_bug, blame.stand_in_bug)]


def fixed_defaults(workspace: Workspace, entry: str) -> Json:
    """Return the defaults on which two processes agree, since some are drawn at random."""
    answers = []
    for _ in range(2):
        with job_in(workspace) as job:
            answers.append(job.call(protocol.describe_defaults(entry)))
    return {flag: value for flag, value in answers[0].items() if answers[1].get(flag) == value}


def of(request: Request, context: Context) -> Json | NoVerdict:
    """Return a release's defaults by flag, or why it cannot be asked. A bug of ours is raised."""

    def ask() -> Json:
        key = f"defaults-{digest(context.environment(request).identity, cache.harness_digest())}"
        found: Json | None = None if request.python else cache.load("verdicts", key)
        if found is None:
            with job_in(context.workspace(request)) as job:
                entries = (e for e in (SERVE, MODULE) if job.call(protocol.describe_flags(e)))
                if (entry := next(entries, None)) is None:
                    raise Unsupported(f"vLLM {request.vllm} has no server.")
            found = fixed_defaults(context.workspace(request), entry)
            cache.store("verdicts", key, found)
        return found

    try:
        return context.once(("defaults", request), ask)
    except NoVerdict as stop:
        if isinstance(stop, Killed) or stop.rule in OUR_BUGS:
            raise
        return stop


def compare(
    cell: Cell, before: Json | NoVerdict, review: Review, context: Context, outcome: Outcome
) -> None:
    """Add the defaults that differ from the baseline's, which are `before`, to the outcome."""
    pinned = review.deployment.release
    if cell.baseline is None:
        if pinned and pinned != cell.environment.vllm:
            outcome.details["notes"].append(f"add --vllm {pinned} to list the defaults that differ")
        return
    after = of(cell.environment, context)
    if isinstance(before, NoVerdict) or isinstance(after, NoVerdict):
        stop = before if isinstance(before, NoVerdict) else after
        reason = f"Its defaults could not be compared with {cell.baseline.vllm}'s. {stop}"
        outcome.add_gap("defaults", reason)
        return
    typed = (as_name(option.name) for option in review.deployment.options)
    given = {"model", *typed, *review.dests.values()}
    unset = (flag for flag in after if flag in before and as_name(flag) not in given)
    changed = (
        flag for flag in sorted(unset) if meaning_of(before[flag]) != meaning_of(after[flag])
    )
    differing = {flag: [before[flag], after[flag]] for flag in changed}
    outcome.details.update(baseline=cell.baseline.vllm, defaults=differing)
