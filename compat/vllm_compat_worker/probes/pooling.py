"""Put pooling requests to a running engine."""

from __future__ import annotations

import inspect
from typing import Any

import vllm

from .. import protocol
from ..protocol import Json, Tokens, implements
from ..releases.engine_api import pooled_values, task_argument


@implements(protocol.pool)
def pool(llm: Any, prompts: list[Tokens], tasks: list[str]) -> list[Json]:
    """Each answer has its "prompt" and its "values"."""
    results = llm.encode([{"prompt_token_ids": p} for p in prompts], **task_argument(llm, tasks))
    return [{"prompt": p, "values": pooled_values(result)} for p, result in zip(prompts, results)]


@implements(protocol.embed_texts)
def embed_texts(llm: Any, texts: list[str], dimensions: int | None) -> list[Json]:
    """Each answer has its "text", the "prompt" ids that vLLM made of it, and its "values"."""
    params = vllm.PoolingParams(dimensions=dimensions) if dimensions else None
    results = llm.encode(texts, params, use_tqdm=False, **task_argument(llm, ["embed"]))
    return [
        {"text": text, "prompt": list(result.prompt_token_ids), "values": pooled_values(result)}
        for text, result in zip(texts, results)
    ]


@implements(protocol.score_pairs)
def score_pairs(llm: Any, pairs: list[list[str]]) -> list[Json]:
    """Each answer has its "pair" and its "values"."""
    if not hasattr(llm, "score"):
        return []
    outputs = [llm.score(*pair, use_tqdm=False)[0].outputs for pair in pairs]
    scores = [[out.score] if hasattr(out, "score") else out.embedding for out in outputs]
    return [{"pair": pair, "values": values} for pair, values in zip(pairs, scores)]


@implements(protocol.describe_requests)
def describe_requests(llm: Any) -> tuple[list[str], list[str]]:
    """The fields of the release's `PoolingParams`, and the tasks that this engine offers."""
    fields = list(inspect.signature(vllm.PoolingParams).parameters)
    return fields, list(getattr(llm, "supported_tasks", ()))


@implements(protocol.send_request)
def send_request(llm: Any, prompt: Tokens, task: str, params: Json | None) -> Any:
    given = None if params is None else vllm.PoolingParams(**params)
    inputs = {"prompt_token_ids": prompt}
    return pooled_values(llm.encode(inputs, given, use_tqdm=False, **task_argument(llm, [task]))[0])
