"""Engine options as `vllm serve` takes them."""

from __future__ import annotations

import json
import shlex
from typing import Any


def flag_words(options: dict[str, Any]) -> list[str]:
    words = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", value if isinstance(value, str) else json.dumps(value)]
    return words


def as_flags(options: dict[str, Any]) -> str:
    return shlex.join(flag_words(options))
