"""Keep one card's dtype and share of memory out of the scripts that go to other machines."""

from typing import Any

from vllm_compat.checks.script import Name
from vllm_compat.inputs.models import Model
from vllm_compat.runtime.gpus import Gpu


def portable(options: dict[str, Any], model: Model, gpu: Gpu | None) -> dict[str, Any]:
    """The options, with code that chooses again in place of those that we chose for `gpu`."""
    if gpu is None:
        return options
    needed = int(options["gpu_memory_utilization"] * gpu.memory)
    chosen = {
        "dtype": Name(f"dtype_here({options['dtype']!r})"),
        "gpu_memory_utilization": Name(f"share_here({needed:_})"),
    }
    return {**options, **{name: code for name, code in chosen.items() if name not in model.options}}
