"""Tell this machine's limits, and a release's clear refusals, from real faults.

The evidence is where an error was raised and under which condition. The only wording that
counts here is the operating system's or Python's: an exhausted resource, or a missing GPU library.
"""

from __future__ import annotations

import errno
import os
import re

from ..crash import Crash
from ..errors import HarnessError, Untested

CPU_ONLY_NAME = re.compile(r"(^|[._])(cpu|ipex|torch_sdpa)([._]|$)")
KERNEL_MODULE = re.compile(r"_custom_ops|triton|flash_attn|flashinfer|xformers|\.ops\.|\.kernels\.")
GPU_LIBRARIES = ("torch.cuda", "torch._ops", "torch.accelerator", "triton", "xformers", "pynvml")
# Modules of the GPU libraries that a lean environment lacks, as Python quotes them.
LEFT_OUT = re.compile(
    r"'(b12x|cuda|cudnn|cupy|cutlass|flashinfer|humming|instanttensor|nccl|PyNvVideoCodec|quack"
    r"|tilelang|tokenspeed_\w+|vllm_flash_attn)['.]"
)
GPU_BACKEND = re.compile(r"flash_?(infer|attn|attention)", re.IGNORECASE)
PLATFORM_TEST = re.compile(r"current_platform\b|\bis_cpu\(|\bdevice_type\b|\.is_cuda\b|HAS_TRITON")
STAND_INS = "vllm_compat_worker.standins"
# These only pass calls and imports through.
STAND_IN_PLUMBING = (f"{STAND_INS}.hooks", f"{STAND_INS}.install")
# The kernel's out-of-memory killer, and instructions that this processor lacks.
MACHINE_SIGNALS = ("SIGKILL", "SIGILL")
EXHAUSTED = (errno.ENOMEM, errno.EMFILE, errno.ENOSPC, errno.EDQUOT)


def rule_out_exhaustion(crash: Crash) -> None:
    if crash.ending in MACHINE_SIGNALS or crash.type.endswith("MemoryError"):
        raise Untested(f"This machine could not carry the model ({crash}).")
    # Libraries in Rust and C++ quote the system's words inside errors of their own.
    if any(os.strerror(code) in crash.message for code in EXHAUSTED):
        raise HarnessError(f"This machine ran out of a resource ({crash}).")


def rule_out_machine(crash: Crash, device: str) -> None:
    """Raise, if the crash says nothing about what would happen on a suitable GPU."""
    rule_out_exhaustion(crash)
    if device == "cpu" and is_cpu_limit(crash):
        raise Untested(f"This needs a GPU: vLLM's CPU path stops with {crash}")
    frames = [frame for frame in crash.frames if not frame.module.startswith(STAND_INS)]
    if frames and frames[-1].package == "vllm_compat_worker":
        raise HarnessError(f"The worker does not fit this release: {crash}")


def is_cpu_limit(crash: Crash) -> bool:
    frames = [frame for frame in crash.frames if frame.module not in STAND_IN_PLUMBING]
    ours = [
        index
        for index, f in enumerate(frames)
        if f.package == "vllm" or f.module.startswith(STAND_INS)
    ]
    if not ours:
        return False
    last, beneath = frames[ours[-1]], frames[ours[-1] + 1 :]
    # A helper may raise for its caller, so the caller's condition counts too.
    deciding = ours[-2:] if crash.deliberate and not beneath else ours[-1:]
    conditions = [condition for index in deciding for condition in frames[index].conditions]
    return (
        last.module.startswith(STAND_INS)
        or bool(CPU_ONLY_NAME.search(last.module) or KERNEL_MODULE.search(last.module))
        or (crash.type == "ImportError" and crash.message.startswith("libcuda"))  # From the loader.
        or (crash.type == "ModuleNotFoundError" and bool(LEFT_OUT.search(crash.message)))
        or any(frame.module.startswith(GPU_LIBRARIES) for frame in beneath)
        or any(frame.module == "triton.runtime.interpreter" for frame in frames)
        or bool(re.search(r"torch\.ops\._|\b(cuda|ipex|triton)\b|vllm\._", last.code))
        or (crash.deliberate and bool(GPU_BACKEND.search(" ".join([last.code, *last.conditions]))))
        or bool(CPU_ONLY_NAME.search(last.function))
        or last.function == "forward_cuda"
        or (not beneath and any(map(PLATFORM_TEST.search, conditions)))
    )


def is_refusal_of_model(crash: Crash, is_registered: bool) -> bool:
    """Whether the release turned the model or its options down before building anything."""
    if not crash.is_refusal:
        return False
    configuring = any(frame.function == "create_engine_config" for frame in crash.frames)
    raiser = crash.frames[-1]
    if is_registered:
        return configuring and raiser.package == "vllm"
    finding_class = raiser.module.endswith((".registry", ".model_loader.utils", ".models"))
    return configuring or (raiser.package == "vllm" and finding_class)
