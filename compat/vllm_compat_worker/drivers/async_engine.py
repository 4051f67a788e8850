"""vLLM's own async engine, as frameworks hold it."""

from __future__ import annotations

import asyncio
import inspect
from typing import Any

PACKAGE = "vllm"


def drive(folder: str, model: dict[str, Any], options: dict[str, Any]) -> list[dict[str, Any]]:
    import vllm

    for name in [name for name in options if name.endswith("pooler_config")]:
        options[name] = vllm.config.PoolerConfig(**options[name])

    async def ask(engine: Any, number: int, text: str) -> dict[str, Any]:
        if model["kind"] == "generate":
            method, params = engine.generate, vllm.SamplingParams(max_tokens=4, temperature=0)
        elif "task" in inspect.signature(vllm.PoolingParams).parameters:
            offered = await engine.get_supported_tasks()
            task = next((task for task in model["tasks"] if task in offered), model["tasks"][0])
            method, params = engine.encode, vllm.PoolingParams(task=task)
        else:
            method, params = engine.encode, vllm.PoolingParams()
        last = [output async for output in method(text, params, str(number))][-1]
        pooled = getattr(last.outputs, "data", None)
        values = getattr(last.outputs, "embedding", None) if pooled is None else pooled.tolist()
        return {"prompt": list(last.prompt_token_ids), "values": values}

    async def ask_all() -> list[dict[str, Any]]:
        engine = vllm.AsyncLLMEngine.from_engine_args(vllm.AsyncEngineArgs(folder, **options))
        return await asyncio.gather(*(ask(engine, *entry) for entry in enumerate(model["texts"])))

    return asyncio.run(ask_all())
