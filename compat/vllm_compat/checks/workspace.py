"""A worker in one environment, with the results that its cells share."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from vllm_compat.core.crash import Crash
from vllm_compat.core.settings import Settings
from vllm_compat.runtime.environments.environment import Environment
from vllm_compat.runtime.gpus import Gpu
from vllm_compat.runtime.workers import Job, Worker
from vllm_compat_worker.protocol import Call
from . import attempt

T = TypeVar("T")
MAX_REMEMBERED = 128


@dataclass
class Workspace:
    worker: Worker
    settings: Settings
    gpu: Gpu | None
    _latest: dict[str, tuple[Hashable, Any]] = field(default_factory=dict, repr=False)
    _remembered: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    @property
    def environment(self) -> Environment:
        return self.worker.environment

    def job(self, worker: Worker | None = None) -> AbstractContextManager[Job]:
        """A fresh process in which to call probes; of `worker`, if not of the workspace's own."""
        return (worker or self.worker).job(self.settings.timeout)

    def ask(
        self, call: Call[T], worker: Worker | None = None, *, is_under_test: bool = False
    ) -> T | Crash:
        """Call one probe in a process of its own, and return its answer or its crash."""
        with self.job(worker) as job:
            return attempt.ask(job, call, is_under_test=is_under_test)

    def latest(
        self, kind: str, key: Hashable, make: Callable[[], T], is_usable: Callable[[T], bool] = bool
    ) -> T:
        """Return the last result of this kind if it had the same key, and else make a new one."""
        result: T | None = self.kept(kind, key)
        if result is None or not is_usable(result):
            self._latest.pop(kind, None)
            self.keep(kind, key, result := make())
        return result

    def remembered(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the small result that `make` last gave for `key`. The longest unused are dropped."""
        result: T = self._remembered.pop(key) if key in self._remembered else make()
        self._remembered[key] = result
        if len(self._remembered) > MAX_REMEMBERED:
            del self._remembered[next(iter(self._remembered))]
        return result

    def keep(self, kind: str, key: Hashable, result: object) -> None:
        self._latest[kind] = key, result

    def kept(self, kind: str, key: Hashable) -> Any:
        known, result = self._latest.get(kind, (None, None))
        return result if known == key else None
