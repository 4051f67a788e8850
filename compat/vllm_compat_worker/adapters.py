"""Give vLLM a LoRA adapter: as a model, or with every request to the running engine."""

from __future__ import annotations

import functools
from typing import Any

import vllm

from . import engine


def read_config(folder: str) -> None:
    """The first step of starting an engine, which fetches no weights."""
    vllm.EngineArgs(model=folder).create_engine_config()


def attach(path: str) -> None:
    with_adapter(engine.running["llm"], path)


def with_adapter(llm: Any, path: str) -> None:
    from vllm.lora.request import LoRARequest

    request = LoRARequest("adapter", 1, path)
    for name in [name for name in ("generate", "encode", "score") if hasattr(llm, name)]:
        setattr(llm, name, functools.partial(getattr(llm, name), lora_request=request))
