"""ms-swift's `VllmEngine`, as `swift infer --infer_backend vllm` uses it."""

from __future__ import annotations

import inspect
import sys
from typing import Any

PACKAGE = "swift"


def drive(folder: str, model: dict[str, Any], options: dict[str, Any]) -> list[dict[str, Any]]:
    import swift
    import torch

    api = swift if hasattr(swift, "VllmEngine") else __import__("swift.llm").llm
    if not hasattr(api, "VllmEngine"):
        raise NotImplementedError("This ms-swift is older than its VllmEngine class.")
    takes = inspect.signature(api.VllmEngine).parameters
    task = {"embed": "embedding", "classify": "seq_cls"}.get(model["kind"])
    labels = model["labels"] if task == "seq_cls" else None
    known = {"torch_dtype": getattr(torch, options.pop("dtype")), "use_hf": True}
    known.update(task_type=task, num_labels=labels, model_type=swift_model_type(model))
    if task:  # As its command line chooses.
        known["use_async_engine"] = True
    named = {name: value for name, value in {**known, **options}.items() if name in takes}
    rest = {name: value for name, value in options.items() if name not in takes}
    engine = api.VllmEngine(folder, **named, engine_kwargs=as_objects(rest))
    requests = [api.InferRequest([{"role": "user", "content": text}]) for text in model["texts"]]
    config = api.RequestConfig(max_tokens=4, temperature=0)
    answers = engine.infer(requests, config, use_tqdm=False)
    if labels != 1 or not getattr(answers[0], "prompt_token_ids", None):
        return []
    return [{"prompt": a.prompt_token_ids, "values": a.choices[0].message.content} for a in answers]


def swift_model_type(model: dict[str, Any]) -> str | None:
    """ms-swift tells families apart by the folder's name, and a miniature's says nothing."""
    modules = [module for name, module in sys.modules.items() if name.startswith("swift.")]
    matchers = filter(None, (vars(module).get("get_matched_model_types") for module in modules))
    types: list[str] = next(matchers, lambda _: [])([model["architecture"]])
    return model["type"] if model["type"] in types else next(iter(types), None)


def as_objects(options: dict[str, Any]) -> dict[str, Any]:
    from vllm import config

    poolers = [name for name in options if name.endswith("pooler_config")]
    return {**options, **{name: config.PoolerConfig(**options[name]) for name in poolers}}
