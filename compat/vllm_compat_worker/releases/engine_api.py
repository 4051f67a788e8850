"""How each release spells engine options and pooling calls."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterable
from typing import Any

import vllm


def option_names() -> set[str]:
    fields = {field.name for field in dataclasses.fields(vllm.EngineArgs)}
    return fields | set(inspect.signature(vllm.LLM.__init__).parameters) - {"self", "kwargs"}


def pooler_fields() -> list[str]:
    pooler = getattr(vllm.config, "PoolerConfig", None)
    return [field.name for field in dataclasses.fields(pooler)] if pooler else []


def as_objects(options: dict[str, Any]) -> dict[str, Any]:
    """`LLM` takes pooler settings only as an object, where the command line takes JSON."""
    return {
        name: vllm.config.PoolerConfig(**value)
        if name.endswith("pooler_config") and isinstance(value, dict)
        else value
        for name, value in options.items()
    }


def task_argument(llm: Any, tasks: list[str]) -> dict[str, str]:
    """Name the first of `tasks` that the engine offers, where `encode` takes a task."""
    if "pooling_task" not in inspect.signature(llm.encode).parameters:
        return {}
    offered = [task for task in tasks if task in getattr(llm, "supported_tasks", tasks)]
    return {"pooling_task": (offered or tasks)[0]}


def pooled_values(result: Any) -> Any:
    output = result.outputs
    return output.data.float().tolist() if hasattr(output, "data") else output.embedding


def implementation(llm: Any) -> str | None:
    """Whose model code the engine runs: "native" or "transformers". None if it does not say."""
    try:
        from vllm.model_executor.model_loader.utils import get_model_architecture

        model_class, _ = get_model_architecture(llm.llm_engine.model_config)
    except Exception:
        return None
    return implementation_of(model_class)


def implementation_of(model_class: type) -> str:
    backend = "vllm.model_executor.models.transformers"
    is_borrowed = any(base.__module__.startswith(backend) for base in model_class.__mro__)
    return "transformers" if is_borrowed else "native"


def engine_name(engine: Any) -> str:
    return "V1" if type(engine).__module__.startswith("vllm.v1.") else "V0"


def dtype_name(model_config: Any) -> str:
    return str(model_config.dtype).removeprefix("torch.")


def layer_choices(layers: Iterable[Any]) -> dict[str, str]:
    """The backends of the attention layers among these."""
    impls = [getattr(layer, "impl", None) for layer in layers]
    names = {type(impl).__name__.removesuffix("Impl") for impl in impls if hasattr(impl, "scale")}
    return {
        "attention": ", ".join(sorted(name.removesuffix("Backend") for name in names)) or "none"
    }


def running_model(llm: Any) -> Any:
    """The model of a started `LLM`, or None if that is in another process."""
    try:
        return _core(llm).model_executor.driver_worker.model_runner.model
    except AttributeError:
        return None


def chunking_scheduler(llm: Any) -> Any:
    """The running scheduler, if it cuts prompts that exceed its budget into chunks."""
    scheduler = getattr(_core(llm), "scheduler", None)
    if not hasattr(scheduler, "max_num_scheduled_tokens"):
        return None
    return scheduler if chunks_prompts(scheduler.scheduler_config) else None  # type: ignore[union-attr]


def chunks_prompts(settings: Any) -> bool:
    """Return whether a scheduler's config has chunked prefill on, under either of its names."""
    if hasattr(settings, "chunked_prefill_enabled"):
        return bool(settings.chunked_prefill_enabled)
    return bool(settings.enable_chunked_prefill)


def _core(llm: Any) -> Any:
    return getattr(getattr(llm.llm_engine, "engine_core", None), "engine_core", llm.llm_engine)


def import_model_class(architecture: str) -> None:
    """The registry logs why a model's module does not import, then only says that it failed."""
    entry = getattr(vllm.ModelRegistry, "models", {}).get(architecture)
    if entry is not None:
        entry.load_model_cls()
