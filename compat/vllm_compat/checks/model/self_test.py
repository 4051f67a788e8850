"""Run a known-good miniature in each environment before any model is blamed there."""

import dataclasses
import time
from dataclasses import dataclass

from vllm_compat.checks.context import Context
from vllm_compat.checks.workspace import Workspace
from vllm_compat.core import cache
from vllm_compat.core.errors import HarnessError
from vllm_compat.core.files import digest
from vllm_compat.core.results import Outcome
from vllm_compat.core.settings import Settings
from vllm_compat.inputs.models import PLAIN_MODEL
from vllm_compat.inputs.trees import release_tree
from vllm_compat.matrix.cells import Cell
from vllm_compat.runtime import gpu_workers
from vllm_compat.runtime.environments.environment import Request
from vllm_compat.runtime.index.builds.build import KNOWN
from vllm_compat_worker import protocol
from . import pipeline
from .verdict import verdict

KERNEL_CALLS = "vllm/_custom_ops.py"


@dataclass(frozen=True)
class SelfTest:
    """How the known-good miniature fared."""

    seconds: float
    # Its failure under the user's pins or build, and the package to blame for the pins.
    broken: Outcome | None = None
    culprit: str | None = None


def engine_request(context: Context, request: Request) -> Request:
    """Return the environment in which a cell's engine runs.

    That is the one without the client if the client moves no key package, so that cells with and
    without it share a worker.
    """
    alone = request.without_client
    is_same = context.environment(request).pins == context.environment(alone).pins
    return alone if is_same else request


def self_test(context: Context, request: Request) -> SelfTest:
    """Run the self-test once for each environment. Raises if it fails and the pins are ours."""
    key = "self-test", request, repr(context.gpu())
    return context.once(key, lambda: _run(context, request))


def _run(context: Context, request: Request) -> SelfTest:
    machine = context.device, repr(context.gpu())
    identity = context.environment(request).identity
    key = f"self-test-{digest(identity, machine, cache.harness_digest())}"
    if not context.settings.fresh and (seconds := cache.load("verdicts", key)):
        return SelfTest(seconds)
    worker, gpu = context.workspace(request).worker, context.gpu()
    # A short --timeout is meant for the user's cells, and the first imports are slow.
    timeout = max(context.settings.timeout, Settings.timeout)
    patient = dataclasses.replace(context.settings, timeout=timeout)

    def try_known_good(broken_by: str | None) -> Outcome:
        cell = Cell("load", request, PLAIN_MODEL)
        workspace = Workspace(context.workspace(request).worker, patient, gpu)
        with pipeline.subject_of(cell, context, workspace, ["load"], broken_by) as subject:
            return verdict(pipeline.run(subject))

    if gpu:
        with worker.job(timeout, uses_vllm=False) as job:
            gpu_workers.require_fit(gpu, *job.call(protocol.describe_build()))
    worker.start_job(timeout, uses_vllm=True).end()  # Imports are not timed.
    started = time.monotonic()
    outcome = try_known_good(None)
    seconds = time.monotonic() - started
    if outcome.status == "pass":
        cache.store("verdicts", key, seconds)
        return SelfTest(seconds)
    if not request.is_stock:
        stock = Request(request.vllm)
        if (without_pins := self_test(context, stock)).broken:
            return without_pins  # The build is at fault, whatever the pins.
        versions = {context.environment(r).packages["transformers"] for r in (stock, request)}
        culprit = "transformers" if len(versions) > 1 else "vllm"
        # Now that the pins are known to be the cause, no crash is put down to anything else.
        outcome = try_known_good(culprit)
        if outcome.status == "fail":
            return SelfTest(seconds, outcome, culprit)
    elif outcome.status == "fail" and _has_kernels_of_its_base(request.vllm):
        # The stand-ins fit these kernels if they pass on that release, so the build's Python is at fault.
        self_test(context, Request(KNOWN[request.vllm].base))
        return SelfTest(seconds, outcome)
    raise HarnessError(
        f"The environment fails its self-test on a known-good model. {outcome.reason}",
        outcome.details.get("blame"),
    )


def _has_kernels_of_its_base(version: str) -> bool:
    """Return whether this is a build that calls its kernels as the release before it does."""
    if version not in KNOWN:
        return False
    trees = release_tree(version), release_tree(KNOWN[version].base)
    return len({KERNEL_CALLS in tree.names and tree.read(KERNEL_CALLS) for tree in trees}) == 1
