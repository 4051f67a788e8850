"""What a LoRA adapter's files say about the layers that it changes."""

import re
from typing import Any

from vllm_compat_worker.weights.names import lora_pairs, pattern
from .models import Model
from .weights import Weights

PEFT_PREFIX = "base_model.model."
# The ranks that vLLM takes as a maximum.
MAX_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
PEFT_DEFAULT = 8
# The tensors say which layers are changed, and a miniature has fewer.
NOT_CARRIED_OVER = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
NOT_CARRIED_OVER |= {"inference_mode", "base_model_name_or_path", "revision", "auto_mapping"}


def max_rank_for(rank: int) -> int:
    return next((limit for limit in MAX_RANKS if limit >= rank), MAX_RANKS[-1])


def rank_and_alpha(config: dict[str, Any], module: str) -> tuple[Any, Any]:
    """Return a module's rank and alpha as PEFT does: by the first pattern that fits, or the default."""

    def value(general: str, patterns: str) -> Any:
        for key, specific in (config.get(patterns) or {}).items():
            try:
                if re.fullmatch(rf"(.*\.)?({key})", module.removeprefix(PEFT_PREFIX)):
                    return specific
            except re.error:
                continue
        return config.get(general, PEFT_DEFAULT)

    return value("r", "rank_pattern"), value("lora_alpha", "alpha_pattern")


def design_of(adapter: Model) -> dict[str, Any]:
    """Return the settings, and each kind of layer's rank and alpha, for a miniature of the adapter."""
    config = adapter.config
    general = rank_and_alpha({**config, "rank_pattern": None, "alpha_pattern": None}, "")
    modules: dict[str, tuple[Any, Any]] = {}
    for module in lora_pairs(Weights(adapter).tensors):
        kind = pattern(module.removeprefix(PEFT_PREFIX))
        if modules.get(kind, general) == general:
            modules[kind] = rank_and_alpha(config, module)
    settings = {
        k: v for k, v in config.items() if k not in NOT_CARRIED_OVER and v not in (None, {})
    }
    if not modules:
        settings["target_modules"] = config.get("target_modules") or "all-linear"
    return {"settings": settings, "modules": {kind: list(pair) for kind, pair in modules.items()}}
