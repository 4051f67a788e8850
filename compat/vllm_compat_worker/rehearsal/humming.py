"""Humming, a library of quantized kernels, asks the driver by itself."""

from __future__ import annotations

import types
from typing import Any

from ..protocol import Card


def answer_for(card: Card, module: Any) -> None:
    major, minor = card["capability"]
    device = types.SimpleNamespace(
        index=0,
        name=card["name"],
        is_ppu=False,
        sm_count=card["processors"],
        sm_major=major,
        sm_minor=minor,
        sm_version=major * 10 + minor,
    )
    extension = types.SimpleNamespace(_DeviceInfo=lambda index: device)
    module._get_device_info_extension = lambda: extension


def compile_nothing(runtime: Any) -> None:
    from ..weights.tracking import NeedsValues

    def refuse(*arguments: Any, **named: Any) -> None:
        raise NeedsValues("Humming would compile a kernel")

    runtime.KernelRuntime.__new__ = refuse
