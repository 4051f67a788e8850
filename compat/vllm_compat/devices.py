"""Find out whether there is a GPU, without starting CUDA."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    name: str
    driver: str
    capability: tuple[int, int]
    memory: int


@functools.cache
def find_gpu() -> Gpu | str:
    """The first visible card, or why there is none."""
    import pynvml

    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    if not first or first.startswith("-"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    try:
        pynvml.nvmlInit()
        find = (
            pynvml.nvmlDeviceGetHandleByIndex
            if first.isdigit()
            else pynvml.nvmlDeviceGetHandleByUUID
        )
        card = find(int(first) if first.isdigit() else first)
        return Gpu(
            pynvml.nvmlDeviceGetName(card),
            pynvml.nvmlSystemGetDriverVersion(),
            tuple(pynvml.nvmlDeviceGetCudaComputeCapability(card)),
            pynvml.nvmlDeviceGetMemoryInfo(card).total,
        )
    except pynvml.NVMLError as error:
        return f"no NVIDIA GPU was found ({error})"


def choose_device(asked: str) -> str:
    if asked != "auto":
        return asked
    return "cuda" if isinstance(find_gpu(), Gpu) else "cpu"
