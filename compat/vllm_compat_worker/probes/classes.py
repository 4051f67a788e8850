"""Which of transformers' classes is a config's model, and which class reads the config."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import transformers

from ..releases.config_classes import own_config_class
from ..sizes.keys import Config
from .published_keys import BUILT_IN


def plainly_spelt(name: str) -> str:
    return re.sub(r"[_-]", "", name).lower()


def class_name(architecture: str) -> str | None:
    """transformers respells a model as it adopts it: PhiMoE is its Phimoe."""
    if hasattr(transformers, architecture):
        return architecture
    plain = plainly_spelt(architecture)
    return next((name for name in transformers.__all__ if plainly_spelt(name) == plain), None)


def config_class_of(name: str | None) -> Any:
    return getattr(getattr(transformers, name or "", None), "config_class", None)


def reference_class(config: Config) -> str | None:
    """None unless transformers' class is known to be the model that the config describes."""
    architecture = config["architectures"][0]
    name = class_name(architecture)
    if name is None or (reader := config_class_of(name)) is None:
        return name if name == architecture else None
    if name != architecture and not _reads(reader, config.get("model_type")):
        return None
    return None if "auto_map" in config and _departs(config, reader.model_type) else name


def _reads(reader: Any, model_type: Any) -> bool:
    return model_type == reader.model_type or own_config_class(model_type) is reader


def _departs(config: Config, model_type: Any) -> bool:
    """Whether it asks its own code for something that transformers' port leaves out."""
    if isinstance(text := config.get("text_config"), dict):
        reader = config_class_of((text.get("architectures") or [None])[0])
        if _departs(text, reader.model_type if reader else text.get("model_type")):
            return True
    return _contradicts(config, BUILT_IN.get(model_type, {}))


def _contradicts(config: Config, fixed: Config) -> bool:
    return any(
        _contradicts(config[key], value)
        if isinstance(value, dict) and isinstance(config[key], dict)
        else config[key] != value
        for key, value in fixed.items()
        if config.get(key) is not None
    )


def load_config(folder: Path, trust: bool) -> Any:
    return renamed_config(folder) or transformers.AutoConfig.from_pretrained(
        folder, trust_remote_code=trust
    )


def renamed_config(folder: Path) -> Any:
    """The config, if its type is the release's further name for one of transformers' own."""
    # Unlike the mapping and the classes, these names are not changed by an engine that has run.
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES as known

    config = json.loads((folder / "config.json").read_bytes())
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind in known or not config.get("architectures"):
        return None
    reader = config_class_of(class_name(str(config["architectures"][0])))
    if reader is None or own_config_class(kind) is not reader:
        return None
    # The type chooses how tensors are converted.
    adopted = next((name for name in known if known[name] == reader.__name__), kind)
    renamed = reader.from_dict({**config, "model_type": adopted})
    renamed.model_type = adopted
    return renamed
