"""Decide whose fault a crash is, by an ordered list of named rules.

A rule is a function that returns why the cell has no verdict, or None to pass the crash on. Its
name is recorded in the cell as `details.blame`. The rules here hold for every check. They go by where
an error was raised and under which condition, and read only the system's or Python's own wording.
"""

import errno
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from sys import stdlib_module_names
from typing import TypeVar

from vllm_compat.core.crash import Crash, Frame
from vllm_compat.core.errors import HarnessError, NoUsableGpu, NoVerdict, Untested

CPU_ONLY_NAME = re.compile(r"(^|[._])(cpu|ipex|torch_sdpa)([._]|$)")
KERNEL_MODULE = re.compile(r"_custom_ops|triton|flash_attn|flashinfer|xformers|\.ops\.|\.kernels\.")
GPU_LIBRARIES = ("torch.cuda", "torch._ops", "torch.accelerator", "triton", "xformers", "pynvml")
# Modules of the GPU libraries that a lean environment lacks, as Python quotes them.
LEFT_OUT = re.compile(
    r"'(b12x|cuda|cudnn|cupy|cutlass|flashinfer|humming|instanttensor|nccl|PyNvVideoCodec|quack"
    r"|tilelang|tokenspeed_\w+|vllm_flash_attn)['.]"
)
# In Python's words. A compiled module, whose name starts with an underscore, may be left out.
MISFIT_IMPORT = re.compile(r"cannot import name |No module named '(\w+\.)+[a-zA-Z]\w*'")
GPU_BACKEND = re.compile(r"flash_?(infer|attn|attention)", re.IGNORECASE)
PLATFORM_TEST = re.compile(r"current_platform\b|\bis_cpu\(|\bdevice_type\b|\.is_cuda\b|HAS_TRITON")
WORKER = "vllm_compat_worker"
STAND_INS = f"{WORKER}.standins"
# A line of the worker that only passes the release's own call on.
FORWARDING = re.compile(r"\b(func|real\w*)\(")
# Every operation of a loader passes through this module, which raises what torch would.
WATCHING_TORCH = f"{WORKER}.weights.tracking"
# These only pass calls and imports through.
STAND_IN_PLUMBING = (f"{STAND_INS}.hooks", f"{STAND_INS}.install")
# A client's process under the out-of-memory killer, and instructions that this processor lacks.
MACHINE_SIGNALS = ("SIGKILL", "SIGILL")
# In the words of CUDA's runtime, its libraries and torch's allocator.
CUDA_EXHAUSTED = re.compile(
    r"CUDA (error: )?out of memory|_STATUS_ALLOC_FAILED|CUDA_ERROR_OUT_OF_MEMORY", re.IGNORECASE
)
ACCOUNTING = re.compile(r"(^|[_.])memory(_|\b)|num_available_blocks|cache_size_invalid")
BUILDERS = (
    "triton.runtime.build",
    "triton.common.build",
    "flashinfer.jit.cpp_ext",
    "torch.utils.cpp_extension",
    "torch._inductor.cpp_builder",
)
EXHAUSTED = (errno.ENOMEM, errno.EMFILE, errno.ENOSPC, errno.EDQUOT)


@dataclass
class Failure:
    """A crash, and what a rule may know about it."""

    crash: Crash
    device: str


F = TypeVar("F", bound=Failure)


def name_of(rule: Callable[..., object]) -> str:
    return rule.__name__.replace("_", "-")


def first_match(rules: Iterable[Callable[[F], NoVerdict | None]], failure: F) -> NoVerdict | None:
    """Return what the first matching rule says, with that rule's name in it."""
    for rule in rules:
        if stop := rule(failure):
            stop.rule = name_of(rule)
            return stop
    return None


def apply(rules: Iterable[Callable[[F], NoVerdict | None]], failure: F) -> None:
    """Raise what the first matching rule says. Return if none matches."""
    if stop := first_match(rules, failure):
        raise stop


def exhausted_machine(failure: Failure) -> NoVerdict | None:
    """The machine ran out of memory, disk or file handles, or lacks an instruction."""
    crash = failure.crash
    if crash.ending in MACHINE_SIGNALS or crash.type.endswith("MemoryError"):
        return Untested(f"This machine could not carry the model ({crash}); use a larger one.")
    # Libraries in Rust and C++ quote the system's words inside errors of their own.
    if any(os.strerror(code) in crash.message for code in EXHAUSTED):
        return HarnessError(f"This machine ran out of a resource ({crash}).")
    return None


def gpu_out_of_memory(failure: Failure) -> NoVerdict | None:
    """CUDA could not allocate, or vLLM's own accounting of the card's memory gave up."""
    crash = failure.crash
    last = crash.frames[-1] if crash.frames else None
    is_accounting = (
        last is not None
        and last.package == "vllm"
        and crash.deliberate
        and ACCOUNTING.search(" ".join([last.function, *last.conditions[-1:]]))
    )
    if CUDA_EXHAUSTED.search(crash.message) or (failure.device == "cuda" and is_accounting):
        return NoUsableGpu(f"The GPU's memory ran short, or another process changed it ({crash}).")
    return None


def missing_compiler(failure: Failure) -> NoVerdict | None:
    """A library could not build its kernels or their launcher on this machine."""
    if failure.device != "cpu" and any(f.module.startswith(BUILDERS) for f in failure.crash.frames):
        return NoUsableGpu(
            f"This machine cannot build kernels; it may lack nvcc, ninja, a C compiler or Python's "
            f"headers ({failure.crash})."
        )
    return None


def stand_in_bug(failure: Failure) -> NoVerdict | None:
    """A stand-in failed, or got an argument that it does not know."""
    crash = failure.crash
    if is_in_stand_in(crash) and crash.type != "NotImplementedError":
        return HarnessError(f"A stand-in of ours does not fit this release: {crash}")
    return None


def needs_gpu(failure: Failure) -> NoVerdict | None:
    """It was raised in a CPU-only module or a GPU library, or under a test of the platform."""
    if failure.device == "cpu" and is_cpu_limit(failure.crash):
        return Untested(
            f"This needs a GPU: vLLM's CPU path stops with {str(failure.crash).rstrip('.')}. "
            "Run it on one, or rehearse its start with --for-gpu."
        )
    return None


def worker_bug(failure: Failure) -> NoVerdict | None:
    """It was raised in the worker's own code, or in the standard library beneath it."""
    crash = failure.crash
    last = next((f for f in reversed(crash.frames) if f.package not in stdlib_module_names), None)
    if last is None or last.package != WORKER or is_in_stand_in(crash):
        return None
    # A compiled library has no frames, so its own errors seem to come from its caller.
    package, dot, _ = crash.type.partition(".")
    is_foreign = bool(dot) and package not in stdlib_module_names
    is_torchs = crash.type == "RuntimeError" and last.module == WATCHING_TORCH
    if is_foreign or is_torchs or FORWARDING.search(last.code):
        return None
    if crash.type == "NotImplementedError":
        return None
    return HarnessError(f"The worker does not fit this release: {crash}")


def worker_limit(failure: Failure) -> NoVerdict | None:
    """The worker says that it cannot do this, or that it needs the weights' values."""
    crash = failure.crash
    is_ours = any(f.package == WORKER for f in crash.frames[-1:]) and not is_in_stand_in(crash)
    if (is_ours and crash.type == "NotImplementedError") or crash.type.endswith(".NeedsValues"):
        return Untested(f"This cannot be checked here ({crash}).")
    return None


MACHINE = (gpu_out_of_memory, exhausted_machine, missing_compiler)
RULES = (*MACHINE, stand_in_bug, needs_gpu, worker_bug, worker_limit)


def rule_out_own_trouble(crash: Crash) -> None:
    """Raise if the machine ran out of something, or the worker has a bug."""
    apply((*MACHINE, stand_in_bug, worker_bug), Failure(crash, ""))


def rule_out_machine(crash: Crash, device: str) -> None:
    """Raise if the crash says nothing about what would happen on a suitable GPU."""
    apply(RULES, Failure(crash, device))


def is_in_stand_in(crash: Crash) -> bool:
    ours = [frame for frame in _without_plumbing(crash) if _is_vllm_or_stand_in(frame)]
    return any(frame.module.startswith(STAND_INS) for frame in (*ours[-1:], *crash.frames[-1:]))


def _without_plumbing(crash: Crash) -> list[Frame]:
    return [frame for frame in crash.frames if frame.module not in STAND_IN_PLUMBING]


def _is_vllm_or_stand_in(frame: Frame) -> bool:
    return frame.package == "vllm" or frame.module.startswith(STAND_INS)


def is_cpu_limit(crash: Crash) -> bool:
    """Whether the crash comes from running vLLM without a GPU."""
    frames = _without_plumbing(crash)
    ours = [index for index, frame in enumerate(frames) if _is_vllm_or_stand_in(frame)]
    if not ours:
        return False
    last, beneath = frames[ours[-1]], frames[ours[-1] + 1 :]
    # A helper may raise for its caller, so the caller's condition counts too.
    deciding = ours[-2:] if crash.deliberate and not beneath else ours[-1:]
    conditions = [condition for index in deciding for condition in frames[index].conditions]
    if last.module.startswith(STAND_INS):
        return crash.type == "NotImplementedError"
    if lacks_lora(crash):
        return False
    return (
        bool(CPU_ONLY_NAME.search(last.module) or KERNEL_MODULE.search(last.module))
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


def lacks_lora(crash: Crash) -> bool:
    """Return whether the release has no LoRA for the model's class. Every device's runner asks that."""
    tests = [test for frame in crash.frames[-1:] for test in (frame.code, *frame.conditions)]
    return any("supports_lora(" in test for test in tests)


def is_missing_package(crash: Crash) -> bool:
    """Return whether an import failed for want of a package or a library, which one can install.

    It is not so where an installed package lacks a name or a module: then the two do not fit.
    """
    if not crash.type.endswith(("ImportError", "ModuleNotFoundError")):
        return False
    is_about_kernels = KERNEL_MODULE.search(crash.message) or LEFT_OUT.search(crash.message)
    return bool(is_about_kernels) or not MISFIT_IMPORT.match(crash.message)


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
