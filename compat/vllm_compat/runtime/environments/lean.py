"""What a CPU run can do without. The versions stay those of the full environment."""

import re
from collections.abc import Collection

from packaging.version import Version

from ..index import projects

# Kernel libraries, their compilers, and loaders that copy straight to a card.
GPU_ONLY = re.compile(
    r"flashinfer.*|tilelang|quack-kernels|humming-kernels|tokenspeed-.*|cupy-.*|cuda-tile"
    r"|nvidia-(cutlass-.*|cudnn-frontend|cuda-(nvcc|cccl|crt)|nvvm|cusolver.*)"
    r"|pynvvideocodec|instanttensor|vllm-flash-attn|vllm-nccl-.*"
)
# What the CUDA build of torch links to, and so cannot be imported without.
CUDA_RUNTIME = re.compile(r"nvidia-(?!ml-py).*|cuda-toolkit")
TORCH_FAMILY = ("torch", "torchaudio", "torchcodec", "torchvision")
ASKED_FOR = ""


def lean_pins(
    pins: dict[str, str], required_by: dict[str, set[str]], of_release: Collection[str]
) -> dict[str, str]:
    """Leave out the GPU libraries that only packages `of_release` ask for, and what they bring."""
    cpu_builds = _cpu_builds(pins)

    def is_needed(package: str, by: str) -> bool:
        is_for_gpu = GPU_ONLY.fullmatch(package) or (cpu_builds and CUDA_RUNTIME.fullmatch(package))
        return not (is_for_gpu and by in of_release)

    kept = {ASKED_FOR}
    while reached := {
        package
        for package in pins.keys() - kept
        if any(is_needed(package, by) for by in required_by.get(package, {ASKED_FOR}) & kept)
    }:
        kept |= reached
    return {name: cpu_builds.get(name, version) for name, version in pins.items() if name in kept}


def _cpu_builds(pins: dict[str, str]) -> dict[str, str]:
    """Return CPU builds for all of torch's packages or for none: they are linked against one build."""
    builds = {name: f"{Version(pins[name]).public}+cpu" for name in TORCH_FAMILY if name in pins}
    is_offered = all(Version(build) in projects.releases(name) for name, build in builds.items())
    return builds if is_offered else {}
