"""The config classes with which a release reads model types that transformers does not know."""

from __future__ import annotations

from typing import Any


def _registry() -> Any:
    try:
        from vllm.transformers_utils import config
    except Exception:  # Under another transformers, vLLM may not import.
        return {}
    return getattr(config, "_CONFIG_REGISTRY", {})


def own_model_types() -> list[str]:
    return list(_registry())


def own_config_class(model_type: Any) -> Any:
    """None if the release leaves the type to transformers."""
    return _registry()[model_type] if model_type in own_model_types() else None


def is_registered(architecture: str) -> bool:
    import vllm

    return architecture in vllm.ModelRegistry.get_supported_archs()
