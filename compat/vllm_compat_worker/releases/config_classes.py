"""The config classes with which a release reads model types that transformers does not know."""

from __future__ import annotations

import copy
import json
from typing import Any


def _registry() -> Any:
    try:
        from vllm.transformers_utils import config
    except Exception:  # Under another transformers, vLLM may not import.
        return {}
    return getattr(config, "_CONFIG_REGISTRY", {})


def own_class_names() -> dict[str, str]:
    """By model type. A lazy registry holds names, and importing all of its classes is slow."""
    return {kind: getattr(held, "__name__", held) for kind, held in _registry().items()}


def own_config_class(model_type: Any) -> Any:
    """None if the release leaves the type to transformers."""
    return _registry()[model_type] if model_type in list(_registry()) else None


def as_release_reads(config: dict[str, Any]) -> dict[str, Any]:
    """With the defaults of the release's own class. Empty if it has none that reads the config."""
    try:
        loaded = own_config_class(config.get("model_type")).from_dict(copy.deepcopy(config))
        return dict(json.loads(loaded.to_json_string(use_diff=False)))
    except Exception:
        return {}


def is_registered(architecture: str) -> bool:
    import vllm

    return architecture in vllm.ModelRegistry.get_supported_archs()
