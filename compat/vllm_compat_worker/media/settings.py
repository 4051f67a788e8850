"""The settings that a processor must have to fit a model's config."""

from __future__ import annotations

import inspect
import json
import re
from pathlib import Path
from typing import Any

import transformers

from ..protocol import Json

TOKEN_KEY = re.compile(r"(\w+_token)_(id|index)")
# A processor's setting, and the config's names for the same number.
SAME = {
    "merge_size": ("spatial_merge_size",),
    "spatial_merge_size": ("spatial_merge_size",),
    "temporal_patch_size": ("temporal_patch_size",),
    "pooling_kernel_size": ("pooling_kernel_size",),
    "downsample_factor": ("downsample_factor",),
    "downsample_rate": ("downsample_rate",),
    "max_image_tiles": ("max_num_tiles",),
    "image_grid_pinpoints": ("image_grid_pinpoints",),
    "vision_feature_select_strategy": ("vision_feature_select_strategy",),
    "num_query_tokens": ("num_query_tokens",),
    "max_soft_tokens": ("vision_soft_tokens_per_image",),
    "feature_size": ("num_mel_bins",),
    "image_seq_length": (
        "mm_tokens_per_image",
        "vision_soft_tokens_per_image",
        "image_seq_length",
        "num_image_tokens",
    ),
}


def flat_config(folder: Path, trust: bool) -> Json:
    """The config's keys and those of its towers, with transformers' defaults."""
    loaded = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    config = json.loads(loaded.to_json_string(use_diff=False))
    config.update(config.get("thinker_config") or {})
    vision = config.get("vision_config") or {}
    flat: Json = {"tower_type": vision.get("model_type", "")}
    for part in (
        *(config.get(f"{n}_config") for n in ("text", "audio", "encoder")),
        vision,
        config,
    ):
        flat.update({key: value for key, value in (part or {}).items() if value is not None})
    return flat


def token_ids(config: Json) -> dict[str, int]:
    """The ids by role, such as "image_token"."""
    found = ((TOKEN_KEY.fullmatch(key), value) for key, value in config.items())
    return {key[1]: value for key, value in found if key and type(value) is int and value >= 0}


def part_names(processor_class: Any) -> list[str]:
    """The tokenizer, the image processor and so on, that it is made of."""
    listed = getattr(processor_class, "get_attributes", lambda: processor_class.attributes)
    return list(listed())


def for_processor(processor_class: Any, config: Json) -> Json:
    """What the processor itself needs, to count placeholders."""
    wanted, side, patch = _same(config), _first(config, "image_size"), _first(config, "patch_size")
    # CLIP's towers put a class token before the patches.
    wanted["num_additional_image_tokens"] = int(config["tower_type"].startswith("clip"))
    if patch:
        wanted["patch_size"] = patch
    if side and patch:
        wanted["num_image_tokens"] = (side // patch) ** 2
        wanted["image_seq_len"] = (side // patch // config.get("scale_factor", 1)) ** 2
    taken = inspect.signature(processor_class.__init__).parameters
    return {name: value for name, value in wanted.items() if name in taken}


def for_part(part: Any, config: Json) -> Json:
    """What an image processor, video processor or feature extractor needs, in its own forms."""
    wanted = {name: value for name, value in _same(config).items() if hasattr(part, name)}
    side, patch = _first(config, "image_size"), _first(config, "patch_size")
    for name in ("patch_size", "size", "crop_size", "max_image_size"):
        form, number = setting_of(part, name), patch if name == "patch_size" else side
        if number and type(form) is int:
            wanted[name] = number
        elif number and isinstance(form, dict) and not {"shortest_edge", "longest_edge"} <= {*form}:
            wanted[name] = dict.fromkeys(form, number)  # Both edges together bound an area.
    if "max_image_size" in wanted and isinstance(wanted.get("size"), dict):
        wanted["size"] = dict.fromkeys(wanted["size"], 2 * side)  # It is then cut into tiles.
    return wanted


def setting_of(part: Any, name: str) -> Any:
    """As a file has it. Sizes may be kept in objects of their own."""
    value = getattr(part, name, None)
    if hasattr(value, "height"):
        return {key: size for key, size in vars(value).items() if size is not None}
    return value


def _same(config: Json) -> Json:
    found = {name: [config[key] for key in keys if key in config] for name, keys in SAME.items()}
    return {name: values[0] for name, values in found.items() if values}


def _first(config: Json, key: str) -> int:
    value = config.get(key)
    value = value[0] if isinstance(value, list) and value else value
    return value if type(value) is int else 0
