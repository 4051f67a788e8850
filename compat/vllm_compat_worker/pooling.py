"""Put further kinds of pooling request to the running engine."""

from __future__ import annotations

import inspect
from typing import Any

import vllm

from . import engine


def score(pairs: list[list[str]]) -> list[dict[str, Any]]:
    return score_pairs(engine.running["llm"], pairs)


def score_pairs(llm: Any, pairs: list[list[str]]) -> list[dict[str, Any]]:
    if not hasattr(llm, "score"):
        return []
    outputs = [llm.score(*pair, use_tqdm=False)[0].outputs for pair in pairs]
    scores = [[out.score] if hasattr(out, "score") else out.embedding for out in outputs]
    return [{"pair": pair, "values": values} for pair, values in zip(pairs, scores)]


def describe_requests() -> dict[str, list[str]]:
    """The release's own request fields, and the tasks that it knows and this engine offers."""
    return {
        "fields": list(inspect.signature(vllm.PoolingParams).parameters),
        "offered": list(getattr(engine.running["llm"], "supported_tasks", ())),
    }


def send(prompt: list[int], task: str | None, params: dict[str, Any] | None) -> Any:
    return encode_with(engine.running["llm"], prompt, task, params)


def encode_with(
    llm: Any, prompt: list[int], task: str | None, params: dict[str, Any] | None
) -> Any:
    named = (
        {"pooling_task": task} if "pooling_task" in inspect.signature(llm.encode).parameters else {}
    )
    given = None if params is None else vllm.PoolingParams(**params)
    (result,) = llm.encode({"prompt_token_ids": prompt}, given, use_tqdm=False, **named)
    output = result.outputs
    return output.data.float().tolist() if hasattr(output, "data") else output.embedding
