"""What one of vLLM's modules is shown in place of torch, or of the platform."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch

FACTORIES = ("arange", "as_tensor", "empty", "full", "ones", "tensor", "zeros")


class View:
    """Has the attributes of `original`, apart from `changes`."""

    def __init__(self, original: Any, **changes: Any) -> None:
        vars(self).update(changes, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _on_cpu(factory: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("device") == "cuda":
        kwargs["device"] = "cpu"
    return factory(*args, **kwargs)


def keep_tensors_on_cpu(module: Any) -> None:
    """For a module that names CUDA as its device."""
    factories = {name: functools.partial(_on_cpu, getattr(torch, name)) for name in FACTORIES}
    cuda = View(torch.cuda, device=contextlib.nullcontext)
    module.torch = View(torch, cuda=cuda, **factories)


def hide_cpu_platform(module: Any) -> None:
    """For a module whose path for the CPU does less than its general one."""
    if hasattr(module, "current_platform"):
        module.current_platform = View(module.current_platform, is_cpu=lambda: False)
