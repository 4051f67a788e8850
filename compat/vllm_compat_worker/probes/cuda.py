"""What this environment's torch was built for. Asking starts no CUDA."""

from __future__ import annotations

import torch

from .. import protocol
from ..protocol import implements


@implements(protocol.describe_build)
def describe_build() -> tuple[str | None, list[str]]:
    """The CUDA version, and the GPU architectures."""
    flags = torch._C._cuda_getArchFlags() if torch.version.cuda else ""
    return torch.version.cuda, (flags or "").split()
