"""Fit the encoders of images and sound to a smaller model."""

from __future__ import annotations

import math
import re

from .keys import HEADS, LAYERS, WIDTH, Config, first_size, sizes_of

TOWER = re.compile(r"(vision|visual|audio|encoder|perceiver|projector)\w*_config")
# Keys, in a tower or beside it, that may repeat the language model's width.
OUTPUT_WIDTHS = (
    "out_hidden_size",
    "text_hidden_size",
    "output_dim",
    "projection_dim",
    "projector_hidden_size",
)
# Keys that number the tower's layers whose outputs are used.
TAPS = ("deepstack_visual_indexes", "intermediate_layers_indices")
FEATURE_LAYERS = ("vision_feature_layer", "vision_feature_layers")


def fit(full: Config, small: Config) -> Config:
    """The changes to `small` that keep its towers in step with its language model."""
    text, small_text = (config.get("text_config") or config for config in (full, small))
    widths = first_size(text, WIDTH), first_size(small_text, WIDTH)
    changes: Config = {}
    for key, tower in full.items():
        if TOWER.fullmatch(key) and isinstance(tower, dict):
            fitted = {**tower, **small[key]}
            resized = {
                **_own_width(tower, fitted, *widths),
                **_following(tower, OUTPUT_WIDTHS, *widths),
                **_layer_numbers(tower, fitted, first_size(small_text, LAYERS)),
                # A tower that vLLM leaves to transformers would be built in this, not in float32.
                **dict.fromkeys(tower.keys() & {"dtype", "torch_dtype"}),
            }
            changes[key] = {**small[key], **{k: v for k, v in resized.items() if v != fitted[k]}}
            merged = map(_merged_width, (tower, fitted))
            changes.update(_following(full, ("out_hidden_size",), *merged))
            changes.update(_following(full, OUTPUT_WIDTHS, *widths))
            if key.startswith("vis"):
                changes.update(_feature_layers(full, first_size(fitted, LAYERS)))
    return changes


def joined(config: Config) -> Config:
    """A default config, whose tower and language model transformers makes apart, as one model."""
    tower = config.get("vision_config")
    if not isinstance(tower, dict):
        return config
    tower, width = dict(tower), first_size(config.get("text_config") or config, WIDTH)
    if width and "out_hidden_size" in tower:
        tower["out_hidden_size"] = width
    elif width and tower.keys() >= {"embed_dim", "hidden_size"}:
        tower["hidden_size"] = width
    if ratio := tower.get("pixel_shuffle_ratio"):
        tower["intermediate_size"] = int(tower["hidden_size"] / ratio**2)
        tower["vision_output_dim"] = tower["projector_output_dim"]
    # Patches are pooled in squares, so a side must have a whole number of those.
    group = first_size(config, ("scale_factor", "downsample_factor"))
    group = group or 2 * math.isqrt(config.get("mm_tokens_per_image") or 0)
    if group and len(sizes_of(tower, ("image_size", "patch_size"))) == 2:
        step = group * tower["patch_size"]
        tower["image_size"] = math.ceil(tower["image_size"] / step) * step
    return {**config, "vision_config": tower}


def _following(config: Config, names: tuple[str, ...], old: int, new: int) -> Config:
    return {key: new for key, size in sizes_of(config, names).items() if size == old}


def _merged_width(tower: Config) -> int:
    """That of a square of patches, side by side."""
    return first_size(tower, WIDTH) * first_size(tower, ("merge_size", "spatial_merge_size")) ** 2


def _own_width(tower: Config, small: Config, old: int, new: int) -> Config:
    """Beside an `embed_dim`, a tower's `hidden_size` is that of its output."""
    width, heads = tower.get("embed_dim"), first_size(tower, HEADS)
    if type(width) is not int or not heads or "hidden_size" not in tower:
        return {}
    if width == tower["hidden_size"]:
        return {}
    return {
        "embed_dim": width // heads * first_size(small, HEADS),
        "hidden_size": new if tower["hidden_size"] == old else tower["hidden_size"],
    }


def _layer_numbers(tower: Config, small: Config, text_layers: int) -> Config:
    depth = first_size(small, LAYERS)
    changes: Config = {}
    if depth < first_size(tower, LAYERS):
        if tower.get("fullatt_block_indexes"):  # The others attend within windows.
            changes["fullatt_block_indexes"] = [depth - 1]
        for key in (key for key in TAPS if tower.get(key)):
            # Each may feed a layer of the language model.
            changes[key] = list(range(min(len(tower[key]), depth, text_layers)))
        if "num_global_layers" in tower:
            changes["num_global_layers"] = 1
    taps = tower.get("intermediate_layers_indices")
    if taps and tower.get("vision_output_dim") == (len(taps) + 1) * first_size(tower, WIDTH):
        kept = changes.get("intermediate_layers_indices") or taps
        changes["vision_output_dim"] = (len(kept) + 1) * first_size(small, WIDTH)
    return changes


def _feature_layers(config: Config, depth: int) -> Config:
    def within(number: int) -> int:
        return max(-depth, min(number, depth))

    return {
        key: list(map(within, value)) if isinstance(value, list) else within(value)
        for key in FEATURE_LAYERS
        if depth and isinstance(value := config.get(key), (int, list))
    }
