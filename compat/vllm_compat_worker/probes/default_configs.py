"""The config that stands for an architecture when no checkpoint is named."""

from __future__ import annotations

import contextlib
import json
import re

from ..protocol import STAND_IN_CONFIG
from ..releases.config_classes import is_registered, own_class_names, own_config_class
from ..sizes.keys import Config
from ..sizes.vocabulary import with_small_vocabulary
from .classes import class_name, config_class_of, plainly_spelt
from .published_keys import BUILT_IN, DERIVED, OPEN, OTHER_NAMES, PARTS, ROTATIONS, SECTIONS, UNSET

TASK = re.compile(r"(For[A-Z]\w*|LMHeadModel|Model)$")


def default_for(architecture: str) -> Config | None:
    name = class_name(architecture)
    if name != architecture and not is_registered(architecture):
        return None
    if (reader := config_class_of(name)) is None:
        return _default_of_release(architecture)
    default = reader(**{part: {} for part in PARTS.get(reader.model_type, ())})
    config = complete(json.loads(default.to_json_string()))
    _name_language_model(config.get("text_config") or {})
    return with_small_vocabulary(config, json.loads(default.to_json_string(use_diff=False)))


def _default_of_release(architecture: str) -> Config | None:
    """The defaults of the release's own config class, with which an engine may at least start."""
    stem = plainly_spelt(TASK.sub("", architecture))
    for kind, name in own_class_names().items():
        if stem in (plainly_spelt(kind), plainly_spelt(name.removesuffix("Config"))):
            with contextlib.suppress(Exception):  # Some classes have no defaults.
                config = json.loads(own_config_class(kind)().to_json_string(use_diff=False))
                _name_language_model(config.get("text_config") or {})
                config.update({"model_type": kind, STAND_IN_CONFIG: True})
                return with_small_vocabulary(complete(config), {})
    return None


def complete(config: Config) -> Config:
    """Add what transformers' default leaves open, and every published checkpoint settles."""
    nested = {
        key: complete(value)
        for key, value in config.items()
        if isinstance(value, dict) and key.endswith("_config")
    }
    kind = config.get("model_type", "")
    unset = {key: value for key, value in UNSET.items() if config.get(key, value) is None}
    unset.update({k: value for k, value in OPEN.get(kind, {}).items() if config.get(k) is None})
    if kind in ROTATIONS and "rope_parameters" in config:
        nested["rope_parameters"] = {**ROTATIONS[kind], **config["rope_parameters"]}
    copies = {
        key: config[usual] for key, usual in OTHER_NAMES.get(kind, {}).items() if usual in config
    }
    config = {**BUILT_IN.get(kind, {}), **copies, **config, **nested, **unset}
    if kind in SECTIONS and "rope_scaling" in config:
        config["rope_scaling"] = config["rope_scaling"] or {"type": "mrope", **SECTIONS[kind]}
    try:
        return {**config, **DERIVED[kind](config)}
    except KeyError:  # Nothing to derive, or another transformers has other keys.
        return config


def _name_language_model(text: Config) -> None:
    """vLLM looks the inner model up by its class, where transformers goes by its type."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as classes

    if not text.get("architectures") and text.get("model_type") in classes:
        text["architectures"] = [classes[text["model_type"]]]
