"""What a model's sentence-transformers files say about it."""

import json
from dataclasses import dataclass
from pathlib import Path

from vllm_compat.core.files import read_text
from .file_kinds import MODULE_FILES, WEIGHT_FORMATS
from .models import Model

SETTINGS = "config_sentence_transformers.json"
PLAIN_MODULES = ("Transformer", "Pooling", "Normalize")
# Earlier versions kept a cross-encoder's activation in config.json, under one of these.
ACTIVATION_KEYS = ("sbert_ce_default_activation_function", "sentence_transformers")


@dataclass(frozen=True)
class Module:
    """One step from text to vector."""

    type: str
    path: str

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


def modules_of(model: Model) -> list[Module]:
    """Return the steps as they were saved, or none if it has no sound list of them."""
    if model.folder is None or not model.has("modules.json"):
        return []
    try:
        listed = json.loads(read_text(model.folder / "modules.json", "module list"))
        return [Module(str(entry["type"]), str(entry["path"])) for entry in listed]
    except (ValueError, TypeError, KeyError, RecursionError):
        return []


def is_cross_encoder(model: Model) -> bool:
    saved_as = model.optional_json(SETTINGS).get("model_type")
    return saved_as == "CrossEncoder" or any(key in model.config for key in ACTIVATION_KEYS)


def is_sentence_model(model: Model) -> bool:
    """Return whether sentence-transformers is what gives this model's right answers."""
    if not model.has_tokenizer or model.own_adapter or model.reference:
        return False
    if model.kind == "classify":
        return is_cross_encoder(model)
    return model.kind == "embed" and model.has("modules.json")


def further_modules(model: Model) -> list[Module]:
    """Return the steps beyond pooling and normalising, such as a Dense layer."""
    return [module for module in modules_of(model) if module.kind not in PLAIN_MODULES]


def module_weights(model: Model) -> dict[str, Path]:
    """Return the weight files of its further modules, which are small, if they are on this machine."""
    if model.folder is None or model.on_hub or model.kind != "embed":
        return {}
    folders = [module.path for module in further_modules(model)]
    files = (path for path in model.folder.glob(MODULE_FILES) if path.parent.name in folders)
    return {f"{p.parent.name}/{p.name}": p for p in sorted(files) if p.suffix in WEIGHT_FORMATS}


def needs_own_width(model: Model) -> bool:
    """Return whether its files have sizes that a narrower miniature would not fit."""
    if model.kind != "embed":
        return False
    return bool(further_modules(model) or model.optional_json(SETTINGS).get("truncate_dim"))
