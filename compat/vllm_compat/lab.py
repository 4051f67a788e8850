"""Set up benches: environments, their workers, and the proof that each environment works."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from . import cache, cards, devices
from .bench import Bench
from .cards import GpuWorker
from .checks import load
from .devices import Gpu
from .environments import store
from .environments.environment import Environment, Request
from .environments.shelf import Say
from .errors import HarnessError, NoUsableGpu, NoVerdict
from .files import digest
from .matrix.cells import Cell
from .results import Outcome
from .settings import Settings
from .subjects.models import Model
from .workers import Worker

T = TypeVar("T")
KNOWN_GOOD = Model("arch:LlamaForCausalLM", "a known-good miniature", None)


@dataclass(frozen=True)
class Proof:
    """How the known-good miniature fared. `broken` is its failure under the user's pins."""

    seconds: float
    broken: Outcome | None = None
    culprit: str | None = None


class Lab:
    """Shared by a run's threads. Each thread has a worker of its own."""

    def __init__(self, settings: Settings, device: str, say: Say) -> None:
        self.settings, self.device, self.say = settings, device, say
        # By thread, the environments that it keeps from being evicted.
        self._held: dict[int, dict[Request, contextlib.ExitStack]] = {}
        self._benches: dict[int, Bench] = {}
        self._cards: dict[int, Gpu] = {}
        self._locks: dict[Hashable, threading.Lock] = {}
        self._done: dict[Hashable, Any] = {}
        self.is_stopped = False

    def gpus(self) -> list[Gpu]:
        found = devices.find_gpus() if self.device == "cuda" else []
        if isinstance(found, str):
            raise NoUsableGpu(f"This cell needs a GPU, and {found}.")
        return found

    def gpu(self) -> Gpu | None:
        """The card that this thread holds."""
        return self._cards.get(threading.get_ident())

    @contextlib.contextmanager
    def holding_gpu(self) -> Iterator[Gpu | None]:
        """The thread's last card comes first, since its worker is bound to that."""
        if not (found := self.gpus()):
            yield None
            return
        found = sorted(found, key=lambda card: card != self.gpu())
        with cards.claim(found, lambda: self.is_stopped) as card:
            self._cards[threading.get_ident()] = card
            yield card

    def environment(self, request: Request) -> Environment:
        held = self._held.setdefault(threading.get_ident(), {})

        def hold() -> Environment:
            stack = contextlib.ExitStack()
            environment = stack.enter_context(store.use(request, self.say, self.device))
            held[request] = stack
            return environment

        environment = self._once(request, hold)
        return environment if request in held or request.python else hold()

    def move_on(self) -> None:
        """This thread is done with its release, which the cache may now evict."""
        self._let_go(threading.get_ident())

    def _let_go(self, thread: int) -> None:
        if bench := self._benches.pop(thread, None):
            bench.worker.close()
        for stack in self._held.pop(thread, {}).values():
            stack.close()

    def bench(self, request: Request) -> Bench:
        if self.is_stopped:
            raise HarnessError("The run was interrupted.")
        environment, thread = self.environment(request), threading.get_ident()
        bench, gpu = self._benches.get(thread), self.gpu()
        if not (
            bench and (bench.environment, bench.gpu) == (environment, gpu) and bench.worker.is_alive
        ):
            if bench is not None:
                bench.worker.close()
            worker = GpuWorker(environment, gpu) if gpu else Worker(environment, self.device)
            bench = Bench(worker, self.settings, gpu)
            self._benches[thread] = bench
        return bench

    def engine_request(self, request: Request) -> Request:
        """Without its client, where that moves no key package, so that the two share a worker."""
        alone = request.without_client
        is_same = self.environment(request).pins == self.environment(alone).pins
        return alone if is_same else request

    def engine_bench(self, request: Request) -> Bench:
        """A bench whose environment has had its self-test."""
        request = self.engine_request(request)
        proof = self.proof(request)
        bench = self.bench(request)
        bench.broken_by = proof.culprit
        return bench

    def proof(self, request: Request) -> Proof:
        """Raises where the environment cannot run a known-good model and the pins are ours."""
        return self._once(("proof", request, repr(self.gpu())), lambda: self._prove(request))

    def _prove(self, request: Request) -> Proof:
        environment = self.environment(request)
        key = f"proof-{digest(environment, self.device, repr(self.gpu()), cache.harness_digest())}"
        if not self.settings.fresh and (seconds := cache.load("verdicts", key)):
            return Proof(seconds)
        bench = self.bench(request)
        # A short --timeout is meant for the user's cells, and the first imports are slow.
        patient = dataclasses.replace(
            self.settings, timeout=max(self.settings.timeout, Settings.timeout)
        )
        if bench.gpu:
            with bench.worker.job(patient.timeout, uses_vllm=False) as job:
                cards.require_fit(bench.gpu, **job.call("cuda.describe_build"))
        bench.worker.start_job(patient.timeout, uses_vllm=True).end()  # Imports are not timed.
        started = time.monotonic()
        outcome = _try_known_good(request, Bench(bench.worker, patient, bench.gpu))
        seconds = time.monotonic() - started
        if outcome.status == "pass":
            cache.store("verdicts", key, seconds)
            return Proof(seconds)
        if not request.is_stock:
            stock = Request(request.vllm)
            self.proof(stock)
            versions = {self.environment(r).packages["transformers"] for r in (stock, request)}
            culprit = "transformers" if len(versions) > 1 else "vllm"
            # Now that the pins are known to be the cause, no crash is put down to anything else.
            bench = self.bench(request)
            outcome = _try_known_good(request, Bench(bench.worker, patient, bench.gpu, culprit))
            if outcome.status == "fail":
                return Proof(seconds, outcome, culprit)
        raise HarnessError(
            f"The environment fails its self-test on a known-good model. {outcome.reason}"
        )

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._done:
                try:
                    self._done[key] = make()
                except NoVerdict as stop:
                    self._done[key] = stop
        if isinstance(self._done[key], NoVerdict):
            raise type(self._done[key])(*self._done[key].args)
        result: T = self._done[key]
        return result

    def stop(self) -> None:
        """End the workers under whichever threads are waiting for them."""
        self.is_stopped = True
        for bench in list(self._benches.values()):
            bench.worker.stop()

    def close(self) -> None:
        for thread in {*self._benches, *self._held}:
            self._let_go(thread)


def _try_known_good(request: Request, bench: Bench) -> Outcome:
    try:
        return load.run(Cell("load", request, KNOWN_GOOD), bench)
    except NoUsableGpu:
        raise
    except NoVerdict as stop:
        return Outcome(stop.status, str(stop))
