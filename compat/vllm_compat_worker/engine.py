"""Start a real engine and put requests to it."""

from __future__ import annotations

from typing import Any

import vllm

from .releases import engine_api

MAX_STEPS = 100
running: dict[str, Any] = {}


def describe_release() -> dict[str, Any]:
    return {
        "options": sorted(engine_api.option_names()),
        "pooler_fields": engine_api.pooler_fields(),
        "architectures": sorted(vllm.ModelRegistry.get_supported_archs()),
    }


def start(folder: str, architecture: str, options: dict[str, Any]) -> None:
    try:
        running["llm"] = vllm.LLM(folder, **engine_api.as_objects(options))
    except Exception:
        engine_api.import_model_class(architecture)
        raise


def implementation() -> str | None:
    return engine_api.implementation(running["llm"])


def tokens_past(rows: int) -> dict[str, Any]:
    """The tokenizer's tokens from id `rows` on, and what it uses its special tokens for."""
    tokenizer = running["llm"].get_tokenizer()
    past = sorted(
        (number, text) for text, number in tokenizer.get_vocab().items() if number >= rows
    )
    roles = getattr(tokenizer, "special_tokens_map", {})
    return {
        "tokens": past,
        "roles": {role: text for role, text in roles.items() if isinstance(text, str)},
        "template": str(getattr(tokenizer, "chat_template", None) or ""),
    }


def generate(prompts: list[list[int]], sampling: dict[str, Any]) -> list[dict[str, Any]]:
    outputs = running["llm"].generate(
        _as_inputs(prompts), vllm.SamplingParams(**sampling), use_tqdm=False
    )
    return [
        {
            "tokens": list(completion.token_ids),
            "candidates": [list(step) for step in completion.logprobs],
            "values": [[entry.logprob for entry in step.values()] for step in completion.logprobs],
        }
        for completion in (output.outputs[0] for output in outputs)
    ]


def pool(prompts: list[list[int]], tasks: list[str]) -> list[Any]:
    return engine_api.encode(running["llm"], prompts, tasks)


def submit_generation(prompt: list[int]) -> None:
    """Go beneath `LLM`'s own checks, as clients that hold an engine do."""
    (inputs,) = _as_inputs([prompt])
    running["llm"].llm_engine.add_request("probe", inputs, vllm.SamplingParams(max_tokens=2))


def finish_requests() -> None:
    engine = running["llm"].llm_engine
    for _ in range(MAX_STEPS):
        if not engine.has_unfinished_requests():
            return
        engine.step()
    raise TimeoutError(f"the request was still unfinished after {MAX_STEPS} engine steps")


def _as_inputs(prompts: list[list[int]]) -> list[dict[str, list[int]]]:
    return [{"prompt_token_ids": prompt} for prompt in prompts]
