"""What a reproduction finds on the machine that runs it."""

from __future__ import annotations

import functools
import json
import math
import os
import subprocess
import sys

ASK_TORCH = """
import json, torch
card = torch.cuda.get_device_properties(0)
print(json.dumps([card.major, card.total_memory]))
"""
# NVIDIA's device, and the one through which WSL reaches it.
DRIVERS = ("/dev/nvidiactl", "/dev/dxg")


@functools.cache
def card_here() -> list[int] | None:
    """The major capability and the memory of the first usable GPU.

    Another process asks, because this one could no longer fork once it had started CUDA.
    """
    if not any(map(os.path.exists, DRIVERS)):
        return None
    asked = subprocess.run([sys.executable, "-c", ASK_TORCH], capture_output=True)
    return None if asked.returncode else list(json.loads(asked.stdout.splitlines()[-1]))


def dtype_here(found_in: str) -> str:
    """The dtype in which the finding was made, or float32 where this machine lacks it."""
    card = card_here()
    return found_in if card and (found_in != "bfloat16" or card[0] >= 8) else "float32"


def share_here(needed: int) -> float:
    """The share of this machine's card that holds `needed` bytes."""
    card = card_here()
    return min(math.ceil(needed / card[1] * 100) / 100, 0.95) if card else 0.5
