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
    known.update(task_type=task, num_labels=labels, **swift_family(model))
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


def swift_family(model: dict[str, Any]) -> dict[str, Any]:
    """ms-swift tells families apart by the folder's name, and a miniature's says nothing."""
    modules = [vars(module) for name, module in sys.modules.items() if name.startswith("swift.")]
    needed = {"get_matched_model_types", "MODEL_MAPPING"}
    tables = next((names for names in modules if needed <= names.keys()), None)
    types = tables["get_matched_model_types"]([model["architecture"]]) if tables else []
    if not (tables and types):
        return {}
    family = model["type"] if model["type"] in types else types[0]
    meta = tables["MODEL_MAPPING"][family]
    template = meta.template or meta.candidate_templates[0]
    return {"model_type": family, "template_type": template}


def as_objects(options: dict[str, Any]) -> dict[str, Any]:
    from vllm import config

    poolers = [name for name in options if name.endswith("pooler_config")]
    return {**options, **{name: config.PoolerConfig(**options[name]) for name in poolers}}
