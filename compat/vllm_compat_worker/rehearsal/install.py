"""Describe a card to torch, NVML and vLLM."""

from __future__ import annotations

import functools
import os
import sys
import tempfile
from typing import Any

from .. import protocol
from ..protocol import Card
from ..releases.abandoned import supply_empty_modules
from ..standins.hooks import AfterImport, Hook
from . import driver

SETTINGS = {
    "FLASHINFER_DISABLE_JIT": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",  # Or each import compiles C++.
}


def describe_card(card: Card) -> None:
    """Call before torch is imported. No installed file changes."""
    os.environ.update({**protocol.SETTINGS, **SETTINGS})
    supply_empty_modules()
    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "{}.{}".format(*card["capability"])
    os.environ["FLASHINFER_WORKSPACE_BASE"] = tempfile.mkdtemp()  # It writes sources there.
    for name in ("CUDA_VISIBLE_DEVICES", "VLLM_TARGET_DEVICE"):
        os.environ.pop(name, None)
    driver.hide_driver()
    from ..standins.hybrids import define_without_a_driver
    from ..standins.install import inspect_models_in_process
    from ..standins.triton_kernels.interpreting import tune_without_a_driver
    from . import device, dry_run

    device.answer_for(card)
    hooks: dict[str, Hook] = {
        **dry_run.STAND_INS,
        "pynvml": functools.partial(driver.answer_for, card),
        "vllm.third_party.pynvml": functools.partial(driver.answer_for, card),
        "humming.utils.device": functools.partial(driver.answer_humming, card),
        "humming.jit.runtime": driver.compile_nothing,
        "flashinfer.jit": driver.idle_flashinfer,
        "torch.distributed._symmetric_memory": driver.plain_symmetric_memory,
        "tilelang.jit": driver.idle_tilelang,
        "cutlass.cute": driver.idle_cute,
        "triton": tune_without_a_driver,
        "triton.runtime.autotuner": define_without_a_driver,
        "vllm.model_executor.models.registry": inspect_models_in_process,
        "vllm.utils.flashinfer": assume_toolkit,
        "vllm.utils.vmm_driver": assume_virtual_memory,
    }
    for name in hooks.keys() & sys.modules.keys():
        hooks[name](sys.modules[name])
    sys.meta_path.insert(0, AfterImport(hooks))


def assume_toolkit(flashinfer: Any) -> None:
    """The server is taken to have FlashInfer's kernels. vLLM would ask NVIDIA's site for them."""
    for name in vars(flashinfer).keys() & {"has_flashinfer_cubin", "has_nvidia_artifactory"}:
        setattr(flashinfer, name, lambda: True)


def assume_virtual_memory(module: Any) -> None:
    """Where the driver can map memory piece by piece, the KV cache gets more of the card."""
    module.vmm_unavailable_reason = lambda *arguments: None
