"""Give each engine a GPU of its own that can run it."""

import contextlib
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from vllm_compat.core.errors import HarnessError, NoUsableGpu
from . import gpus, system
from .environments.environment import Environment
from .gpus import GIB, Gpu
from .workers import Job, Worker

POLL_SECONDS = 0.2
# The driver frees a dead process's memory a moment after it ends.
RELEASE_SECONDS = 30
RELEASE_SLACK = GIB // 4
# vLLM's own kernels start here, whatever torch supports.
OLDEST_CAPABILITY = (7, 0)
# The rule that `require_fit` names when only a newer driver would help.
OLD_DRIVER = "old-driver"


@contextlib.contextmanager
def claim(cards: list[Gpu], is_stopped: Callable[[], bool]) -> Iterator[Gpu]:
    """Wait for the first card that no other thread or run on this machine holds."""
    while not is_stopped():
        for card in cards:
            path = Path(tempfile.gettempdir(), f"vllm-compat-{os.getuid()}-{card.uuid}.lock")
            with open(path, "a") as lock:
                if system.try_lock(lock):
                    yield card
                    return
        time.sleep(POLL_SECONDS)
    raise HarnessError("The run was interrupted.")


def require_fit(gpu: Gpu, cuda: str | None, architectures: list[str]) -> None:
    """Raise unless a torch built for this `cuda` and these `architectures` can run on the card."""
    if cuda is None:
        raise NoUsableGpu("This cell needs CUDA, and the environment's torch was built without it.")
    if int(cuda.partition(".")[0]) > gpu.cuda:
        raise NoUsableGpu(
            f"This release needs CUDA {cuda}, and the driver of the {gpu} stops at {gpu.cuda}.",
            OLD_DRIVER,
        )
    if not has_kernels(gpu.capability, architectures):
        raise NoUsableGpu(f"This release has no kernels for the {gpu}.")


def has_kernels(capability: tuple[int, int], architectures: list[str]) -> bool:
    is_built = any(_runs(name, capability) for name in architectures)
    return is_built and capability >= OLDEST_CAPABILITY


def _runs(architecture: str, capability: tuple[int, int]) -> bool:
    """Return whether code built for `architecture` runs on the card.

    Machine code suits later cards of the same generation, and PTX suits any later card.
    """
    named = re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", architecture)
    if named is None:
        return False
    built_for = int(named[2]), int(named[3])
    return built_for <= capability and (named[1] == "compute" or built_for[0] == capability[0])


class GpuWorker(Worker):
    """A worker that sees one card, and waits after each job until its memory is free again."""

    def __init__(self, environment: Environment, gpu: Gpu) -> None:
        self.gpu = gpu
        super().__init__(environment, "cuda")

    def _variables(self) -> dict[str, str]:
        # Old releases take only numbers here, and this order makes them NVML's.
        card = {"CUDA_VISIBLE_DEVICES": str(self.gpu.index), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        # A process that has started CUDA cannot be forked.
        return {**super()._variables(), **card, "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}

    @contextlib.contextmanager
    def job(self, seconds: float, *, uses_vllm: bool = True) -> Iterator[Job]:
        enough = gpus.free_memory(self.gpu) - RELEASE_SLACK
        try:
            with super().job(seconds, uses_vllm=uses_vllm) as job:
                yield job
        finally:
            deadline = time.monotonic() + RELEASE_SECONDS
            while gpus.free_memory(self.gpu) < enough and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
