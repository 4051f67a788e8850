"""Engine options as `vllm serve` takes them, and as `vllm.LLM` does."""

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


def as_arguments(options: dict[str, Any]) -> str:
    def argument(name: str, value: Any) -> str:
        is_pooler = name.endswith("pooler_config") and isinstance(value, dict)
        if is_pooler and all(key.isidentifier() for key in value):
            return f"{name}=vllm.config.PoolerConfig({as_arguments(value)})"
        return f"{name}=vllm.config.PoolerConfig(**{value!r})" if is_pooler else f"{name}={value!r}"

    # Option names were checked against the release, so they are identifiers.
    return ", ".join(argument(*option) for option in options.items())
