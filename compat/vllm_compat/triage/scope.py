"""Failures that no choice of model, template, client or release would explain."""

import builtins
import re

from .matching import CARRIERS
from .reading.misfits import misfit_of
from .reading.report import Report
from .reading.tracebacks import Failure
from .sentences import Text, sentence

MEMORY, MACHINE = sentence("out-of-memory"), sentence("machine-fault")
LACKS_MEMORY = re.compile(
    r"(?i)out of memory|\b(?:free|available|enough|insufficient|allocate)\b[\w ]{0,20}\bmemory"
    r"|\b(?:increas|decreas|lower)[^.]{0,60}gpu_memory_utilization"
)
GPU_STACK = re.compile(
    r"\b(?:CUDA|NCCL|HIP|cuDNN)\b.{0,20}\b(?:error|driver)|\blibcu\w+\.so|NVIDIA driver"
)
# What a refusal warns of has not happened.
WARNED_OF = re.compile(
    r"(?i)\b(?:may|might|can|could|will|would) (?:\w+ )?(?:lead|cause|result)[^.]*"
)
MACHINE_TYPES = re.compile(
    r"(?:requests|urllib3|httpx|socket|huggingface_hub|torch\.distributed)\."
)


def machine_trouble(failure: Failure) -> Text | None:
    """Return the cause, if it is a lack of memory or another fault of the machine."""
    if (error := failure.error) is None or misfit_of(error):
        return None
    stated = WARNED_OF.sub("", error.message)
    if error.type.endswith("MemoryError") or LACKS_MEMORY.search(stated):
        return MEMORY
    builtin = getattr(builtins, error.type, None)
    is_from_system = isinstance(builtin, type) and issubclass(builtin, OSError)
    # Libraries raise a plain OSError for their own reasons; the system's has a number.
    is_from_system &= builtin is not OSError or error.message.startswith("[Errno")
    # An engine that hangs or dies shows as one of these in its client.
    is_from_system &= builtin not in (TimeoutError, BrokenPipeError, ConnectionResetError)
    innermost = failure.frames[-1].file if failure.frames else ""
    is_gpu = GPU_STACK.search(stated) or innermost.startswith("torch/cuda/")
    is_remote = MACHINE_TYPES.match(error.type) and "Validation" not in error.type
    return MACHINE if is_from_system or is_gpu or is_remote else None


def lacks_memory(report: Report, failure: Failure | None) -> bool:
    return machine_trouble(failure) == MEMORY if failure else "memory" in report.symptoms


def is_unrelated(failure: Failure, report: Report) -> bool:
    """Return whether the traceback has nothing to do with vLLM or a chat template."""
    if failure.error is None or failure.within("vllm", "jinja2"):
        return False
    texts = [str(failure.error), *(f"{f.file} {f.function} {f.code}" for f in failure.frames)]
    if any(re.search("vllm|chat_template", text, re.IGNORECASE) for text in texts):
        return False
    packages = [f.package for f in failure.frames if f.package not in (None, *CARRIERS)]
    if not report.names_vllm:
        is_placed = packages or (report.versions and failure.frames)
        return bool(is_placed) and not misfit_of(failure.error)
    # Part of a traceback does not show who called, and a server's error has its cause elsewhere.
    is_whole = failure.starts_at_top and not failure.lacks_inner_frames
    return is_whole and bool(packages) and packages[-1] not in ("openai", "aiohttp")
