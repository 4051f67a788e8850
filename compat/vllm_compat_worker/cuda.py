"""What this environment's torch was built for. Asking starts no CUDA."""

from __future__ import annotations

from typing import Any

import torch


def describe_build() -> dict[str, Any]:
    flags = torch._C._cuda_getArchFlags() if torch.version.cuda else ""
    return {"cuda": torch.version.cuda, "architectures": (flags or "").split()}
