"""Run a known-good miniature in each environment before any model is blamed there."""

import dataclasses
import time
from dataclasses import dataclass

from vllm_compat.checks.context import Context
from vllm_compat.checks.workspace import Workspace
from vllm_compat.core import cache
from vllm_compat.core.errors import HarnessError, Killed, NoUsableGpu, NoVerdict
from vllm_compat.core.files import digest
from vllm_compat.core.results import Outcome
from vllm_compat.core.settings import Settings
from vllm_compat.inputs.models import Model
from vllm_compat.matrix.cells import Cell
from vllm_compat.runtime import gpu_workers
from vllm_compat.runtime.environments.environment import Request
from vllm_compat_worker import protocol
from . import load

KNOWN_GOOD = Model("arch:LlamaForCausalLM", "a known-good miniature", None)


@dataclass(frozen=True)
class SelfTest:
    """How the known-good miniature fared. `broken` is its failure under the user's pins."""

    seconds: float
    broken: Outcome | None = None
    culprit: str | None = None


def engine_request(context: Context, request: Request) -> Request:
    """Leave out the client where it moves no key package, so that the two share a worker."""
    alone = request.without_client
    is_same = context.environment(request).pins == context.environment(alone).pins
    return alone if is_same else request


def engine_workspace(context: Context, request: Request) -> Workspace:
    """A workspace whose environment has had its self-test."""
    request = engine_request(context, request)
    culprit = self_test(context, request).culprit
    workspace = context.workspace(request)
    workspace.broken_by = culprit
    return workspace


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
    if gpu:
        with worker.job(timeout, uses_vllm=False) as job:
            gpu_workers.require_fit(gpu, *job.call(protocol.describe_build()))
    worker.start_job(timeout, uses_vllm=True).end()  # Imports are not timed.
    started = time.monotonic()
    outcome = _try_known_good(request, Workspace(worker, patient, gpu))
    seconds = time.monotonic() - started
    if outcome.status == "pass":
        cache.store("verdicts", key, seconds)
        return SelfTest(seconds)
    if not request.is_stock:
        stock = Request(request.vllm)
        self_test(context, stock)
        versions = {context.environment(r).packages["transformers"] for r in (stock, request)}
        culprit = "transformers" if len(versions) > 1 else "vllm"
        # Now that the pins are known to be the cause, no crash is put down to anything else.
        worker = context.workspace(request).worker
        outcome = _try_known_good(request, Workspace(worker, patient, gpu, culprit))
        if outcome.status == "fail":
            return SelfTest(seconds, outcome, culprit)
    raise HarnessError(
        f"The environment fails its self-test on a known-good model. {outcome.reason}",
        outcome.details.get("blame"),
    )


def _try_known_good(request: Request, workspace: Workspace) -> Outcome:
    try:
        return load.run(Cell("load", request, KNOWN_GOOD), workspace)
    except (NoUsableGpu, Killed):
        raise
    except NoVerdict as stop:
        return Outcome.of(stop)
