"""What a check has to work with: settings, environments, workers and GPUs."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from vllm_compat.core.errors import HarnessError, Killed, NoUsableGpu, NoVerdict
from vllm_compat.core.settings import Settings
from vllm_compat.matrix.cells import Cell, Needs
from vllm_compat.runtime import gpu_workers, gpus
from vllm_compat.runtime.environments import building
from vllm_compat.runtime.environments.environment import Environment, Request
from vllm_compat.runtime.environments.storage import Progress
from vllm_compat.runtime.gpu_workers import GpuWorker
from vllm_compat.runtime.gpus import Gpu
from vllm_compat.runtime.index.builds.build import is_folder
from vllm_compat.runtime.workers import Worker
from .workspace import Workspace

T = TypeVar("T")


class Context:
    """Shared by a run's threads. Each thread has a worker of its own."""

    def __init__(
        self, settings: Settings, device: str, say: Progress, rehearses: bool = False
    ) -> None:
        self.settings, self.device, self.say = settings, device, say
        # By thread, the environments that it keeps from being evicted.
        self._held: dict[int, dict[Request, contextlib.ExitStack]] = {}
        self._workspaces: dict[int, Workspace] = {}
        self._gpus: dict[int, Gpu] = {}
        self._locks: dict[Hashable, threading.Lock] = {}
        self._done: dict[Hashable, Any] = {}
        self.is_stopped = False
        # Rehearsals run on the CPU whatever the machine has, and need the libraries of a GPU.
        self._libraries = building.REHEARSAL if rehearses else device
        self._rehearsals = None if rehearses else Context(settings, "cpu", say, rehearses=True)

    def for_cell(self, cell: Cell) -> "Context":
        """Quantized and draft models are loaded for a described card, even if the cell names none.

        A source folder has no kernels of its own, so it stays on the CPU where there is a GPU.
        """
        if self._rehearsals and self.device != "cpu" and is_folder(cell.environment.vllm):
            return self._rehearsals
        model = cell.model if cell.needs is Needs.ENGINE and self.device == "cpu" else None
        describes = cell.for_gpu or (model and (model.is_quantized or model.speculates))
        return self._rehearsals if describes and self._rehearsals else self

    def gpus(self) -> list[Gpu]:
        found = gpus.find_gpus() if self.device == "cuda" else []
        if isinstance(found, str):
            raise NoUsableGpu(
                f"This cell needs a GPU, and {found}; instead, run `pytest -m cpu`, or describe a "
                "card with `vllm-compat run --for-gpu h100`."
            )
        return found

    def gpu(self) -> Gpu | None:
        """The card that this thread holds."""
        return self._gpus.get(threading.get_ident())

    @contextlib.contextmanager
    def holding_gpu(self) -> Iterator[Gpu | None]:
        """Hold a GPU for one cell. The thread's last one comes first, since its worker is bound to it."""
        if not (found := self.gpus()):
            yield None
            return
        found = sorted(found, key=lambda card: card != self.gpu())
        with gpu_workers.claim(found, lambda: self.is_stopped) as card:
            self._gpus[threading.get_ident()] = card
            yield card

    def environment(self, request: Request) -> Environment:
        """Install the environment if need be, and keep it from being evicted."""
        held = self._held.setdefault(threading.get_ident(), {})

        def hold() -> Environment:
            stack = contextlib.ExitStack()
            environment = stack.enter_context(building.use(request, self.say, self._libraries))
            held[request] = stack
            return environment

        environment = self.once(request, hold)
        return environment if request in held or request.python else hold()

    def leave_release(self) -> None:
        """Close this thread's worker, and let the cache evict its environments."""
        self._let_go(threading.get_ident())
        if self._rehearsals:
            self._rehearsals.leave_release()

    def _let_go(self, thread: int) -> None:
        if workspace := self._workspaces.pop(thread, None):
            workspace.worker.close()
        for stack in self._held.pop(thread, {}).values():
            stack.close()

    def workspace(self, request: Request) -> Workspace:
        """This thread's worker in that environment, started if need be."""
        if self.is_stopped:
            raise HarnessError("The run was interrupted.")
        environment, thread = self.environment(request), threading.get_ident()
        workspace, gpu = self._workspaces.get(thread), self.gpu()
        if not (
            workspace
            and (workspace.environment, workspace.gpu) == (environment, gpu)
            and workspace.worker.is_alive
        ):
            if workspace is not None:
                workspace.worker.close()
            worker = GpuWorker(environment, gpu) if gpu else Worker(environment, self.device)
            workspace = Workspace(worker, self.settings, gpu)
            self._workspaces[thread] = workspace
        return workspace

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Compute a value once in a run, for all threads. A `NoVerdict` is remembered too."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._done:
                try:
                    self._done[key] = make()
                except Killed:
                    raise
                except NoVerdict as stop:
                    self._done[key] = stop
        if isinstance(kept := self._done[key], NoVerdict):
            raise type(kept)(kept.args[0], kept.rule)
        result: T = kept
        return result

    def stop(self) -> None:
        """End the workers under whichever threads are waiting for them."""
        self.is_stopped = True
        for workspace in list(self._workspaces.values()):
            workspace.worker.stop()
        if self._rehearsals:
            self._rehearsals.stop()

    def close(self) -> None:
        for thread in {*self._workspaces, *self._held}:
            self._let_go(thread)
        if self._rehearsals:
            self._rehearsals.close()
