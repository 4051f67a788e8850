"""Talk to the worker in an environment. `vllm_compat_worker.server` is the other end."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

from vllm_compat.core import cache
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import HarnessError, Killed
from vllm_compat.core.files import decode
from vllm_compat_worker.private_caches import HUB_SECTION, private_variables
from vllm_compat_worker.protocol import REHEARSAL, SETTINGS, Answer, Call, Card, encode
from .environments.environment import Environment
from .environments.overlay import Overlay

# Loads the worker by path, so that no other package of the host's reaches the environment.
BOOTSTRAP = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("vllm_compat_worker", sys.argv[1] + "/__init__.py")
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
from vllm_compat_worker.programs import put_on_path
from vllm_compat_worker.server import main
put_on_path()
main(*sys.argv[2:])
"""
# Thread pools do not survive a fork. Cores are filled by running several workers instead.
SINGLE_THREADED = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
STARTUP_SECONDS = 900
STOP_SECONDS = 30
# In place of a device.
NO_ENGINE = "none"
# A model may need one with its own transformers, one with PEFT as well, and one for each of two cards.
MAX_LAYERED = 4
# No program sends itself these. Windows lacks the name SIGKILL, and must still import this module.
KILLING = (9, signal.SIGTERM)


class Worker:
    """One long-lived process per environment, which forks a fresh child for every job."""

    def __init__(
        self, environment: Environment, device: str, overlay: Overlay | None = None
    ) -> None:
        self.environment, self.device, self.overlay = environment, device, overlay
        self._layered: dict[Overlay | str, Worker] = {}
        self._scratch = tempfile.TemporaryDirectory(prefix="vllm-compat-")
        self.scratch = Path(self._scratch.name)
        self._pending = b""
        self._job: Job | None = None
        self._lent: Job | None = None
        arguments = [str(cache.worker_folder()), device, str(self.scratch)]
        with open(self.scratch / "worker.log", "wb") as log:
            self._server = subprocess.Popen(
                [environment.python, "-c", BOOTSTRAP, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self.scratch,
                env=self._variables(),
                start_new_session=True,
                bufsize=0,
            )
        self._requests = cast("IO[bytes]", self._server.stdin)
        self._replies = cast("IO[bytes]", self._server.stdout)

    def _variables(self) -> dict[str, str]:
        variables = {**os.environ, **SETTINGS, **SINGLE_THREADED, "TMPDIR": str(self.scratch)}
        variables |= private_variables(cache.section(HUB_SECTION), self.scratch)
        # Otherwise the harmony library downloads its vocabulary from its makers.
        variables.setdefault("TIKTOKEN_ENCODINGS_BASE", str(self.scratch))
        if self.device == "cpu":
            # Huge pages spare each fork most of its page faults, which is a tenth of a cell.
            variables.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
        if self.environment.resolution != "existing":
            # Bytecode is written as modules are first used, which makes later imports 3x faster.
            for name in ("PYTHONPATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE"):
                variables.pop(name, None)
        if self.overlay:
            paths = [str(self.overlay.folder), variables.get("PYTHONPATH")]
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
            variables["CUDA_VISIBLE_DEVICES"] = ""
        return variables

    def layered(self, overlay: Overlay) -> Worker:
        """Return a second worker, which has the overlay's libraries and never runs vLLM."""
        return self._companion(overlay, NO_ENGINE, overlay)

    def rehearsing(self, card: Card, overlay: Overlay | None = None) -> Worker:
        """Return a second worker to which the card is described, since vLLM asks as it is imported."""
        device = REHEARSAL + json.dumps(card)
        return self._companion(f"{device}{overlay}", device, overlay)

    def on_cpu(self) -> Worker:
        """Return a worker that leaves the machine's GPU alone."""
        return self if self.device == "cpu" else self._companion("cpu", "cpu", None)

    def beside(self, environment: Environment) -> Worker:
        """Return a worker of another release, which imports vLLM while this one works."""
        worker = self._companion(environment.python, "cpu", None, environment)
        if worker._job is None:
            worker.send({"preload": True})
        return worker

    def _companion(
        self,
        key: Overlay | str,
        device: str,
        overlay: Overlay | None,
        environment: Environment | None = None,
    ) -> Worker:
        kept = self._layered.pop(key, None)
        if kept and not kept.is_alive:
            kept.close()
            kept = None
        if len(self._layered) == MAX_LAYERED:
            self._layered.pop(next(iter(self._layered))).close()
        self._layered[key] = kept or Worker(environment or self.environment, device, overlay)
        return self._layered[key]

    @property
    def is_alive(self) -> bool:
        return self._server.poll() is None

    @contextlib.contextmanager
    def job(self, seconds: float, *, uses_vllm: bool = True) -> Iterator[Job]:
        job = self._lent or self.start_job(seconds, uses_vllm=uses_vllm)
        try:
            yield job
        finally:
            if job is not self._lent:
                job.end()

    @contextlib.contextmanager
    def shared_job(self, seconds: float, purpose: str, *, uses_vllm: bool = True) -> Iterator[Job]:
        """Yield a job that is left running, for the next caller with the same purpose."""
        job = self._lent or self._job
        if not job or not (self._lent or (job.is_alive and job.purpose == purpose)):
            job = self.start_job(seconds, uses_vllm=uses_vllm)
            job.purpose = purpose
        yield job

    @contextlib.contextmanager
    def lending(self, job: Job) -> Iterator[None]:
        """Let a running job take the place of every new one, which would end it."""
        self._lent = job
        try:
            yield
        finally:
            self._lent = None

    def start_job(self, seconds: float, *, uses_vllm: bool) -> Job:
        """End any earlier job, and fork a process in which each call may take `seconds`."""
        if self._job:
            self._job.end()
        log = self.scratch / "job.log"
        log.unlink(missing_ok=True)
        self.send({"fork": str(log), "preload": uses_vllm})
        try:
            while "pid" not in (reply := self.receive(STARTUP_SECONDS)):
                continue
        except TimeoutError:
            self.stop()
            raise HarnessError(f"The worker did not start within {STARTUP_SECONDS} s.") from None
        self._job = Job(self, reply["pid"], seconds)
        return self._job

    def send(self, message: dict[str, Any]) -> None:
        data = memoryview(encode(message) + b"\n")
        with contextlib.suppress(BrokenPipeError, ValueError):  # `receive` reports the death.
            while data:
                data = data[self._requests.write(data) :]

    def receive(self, seconds: float) -> dict[str, Any]:
        deadline = time.monotonic() + seconds
        while True:
            while b"\n" in self._pending:
                line, _, self._pending = self._pending.partition(b"\n")
                with contextlib.suppress(ValueError):
                    message: dict[str, Any] = json.loads(line)
                    return message
            remaining = max(deadline - time.monotonic(), 0)
            if not select.select([self._replies], [], [], remaining)[0]:
                raise TimeoutError
            if not (data := self._replies.read(2**20)):
                raise self._why_it_stopped()
            self._pending += data

    def _why_it_stopped(self) -> HarnessError:
        status = self._server.wait()
        # The supervisor passes its child's signal on as a shell does.
        number = -status if status < 0 else status - 128
        if number in KILLING:
            return _killed("The worker", number)
        words = f"by {signal.Signals(number).name}" if 0 < number < 32 else f"with status {status}"
        with contextlib.suppress(OSError, IndexError):
            if status == 1:  # An exception ends the log.
                log = decode((self.scratch / "worker.log").read_bytes(), "replace")
                words = log.splitlines()[-1]
        return HarnessError(f"The worker stopped: {words}")

    def stop(self) -> None:
        """End the worker and all that it started. This is safe from any thread."""
        self._requests.close()
        for worker in list(self._layered.values()):
            worker.stop()
        try:
            self._server.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._server.kill()
            self._server.wait()

    def close(self) -> None:
        self.stop()
        for worker in self._layered.values():
            worker.close()
        self._replies.close()
        self._scratch.cleanup()


class Job:
    def __init__(self, worker: Worker, pid: int, seconds: float) -> None:
        self.worker, self.pid, self.seconds = worker, pid, seconds
        self.is_alive = True
        self.purpose: str | None = None

    def call(self, call: Call[Answer]) -> Answer:
        """Run a probe in the job's process. Whatever goes wrong there raises `Crash`."""
        self.worker.send({"call": call})
        try:
            reply = self.worker.receive(self.seconds)
        except TimeoutError:
            self.end()
            message = f"no answer within {self.seconds:g} s"
            raise Crash("TimeoutError", message, ending="timeout", seconds=self.seconds) from None
        except HarnessError:
            self.is_alive = False
            raise
        if "exit" in reply:
            self.is_alive = False
            if -reply["exit"] in KILLING:
                raise _killed("A process of the worker", -reply["exit"])
            raise Crash.from_exit(reply["exit"])
        if "crash" in reply:
            self.purpose = None  # It may have left the process in any state.
            raise Crash.from_json(reply["crash"])
        answer: Answer = reply["value"]
        return answer

    def end(self) -> None:
        if not self.is_alive:
            return
        self.is_alive = False
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        with contextlib.suppress(Killed):  # The next job meets it, if there is one.
            while "exit" not in self.worker.receive(STARTUP_SECONDS):
                continue


def _killed(what: str, number: int) -> Killed:
    hint = ", as happens when memory runs out" if number == signal.SIGKILL else ""
    return Killed(f"{what} was killed by {signal.Signals(number).name}{hint}.", "killed")
