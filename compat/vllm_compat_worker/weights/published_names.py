"""Save a model's tensors as published checkpoints have them, where transformers would not."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from safetensors.torch import load, save_file

# By model type: a regular expression for a saved name, and what to put in its place.
MISSAVED = {
    "deepseek_v4": [
        (r"^model\.", ""),
        (r"^embed_tokens\.", "embed."),
        (r"^hc_head\.hc_", "hc_head_"),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
    ],
    "hy_v4": [
        (r"\.(mlp|shared_experts)\.linear_gate\.", r".\1.gate_proj."),
        (r"^model\.(hc_pre\.)?hc_head\.(hc_pre\.)?hc_(head_)?", "model.hc_head.hc_head_"),
        (r"(\.hc_pre)?\.hc_(attn|mlp)_layer(\.hc_pre)?\.", r".hc_\2_layer.hc_pre."),
    ],
    "kimi_linear": [(r"\.block_sparse_moe\.(gate|up|down)_proj\.", r".mlp.\1_proj.")],
}
# By model type: a tensor that checkpoints have in each layer, used or not, and one of its shape.
IN_EVERY_LAYER = {"axk1": ("post_mlp_layernorm", "input_layernorm")}


def use_published_names(folder: Path) -> None:
    """Rename and complete the tensors of a miniature that transformers has just saved."""
    kind = json.loads((folder / "config.json").read_text()).get("model_type")
    if kind in MISSAVED or kind in IN_EVERY_LAYER:
        tensors = load((folder / "model.safetensors").read_bytes())
        for saved, published in MISSAVED.get(kind, []):
            tensors = {re.sub(saved, published, name): value for name, value in tensors.items()}
        if kind in IN_EVERY_LAYER:
            wanted, model = IN_EVERY_LAYER[kind]
            for name in [name for name in tensors if model in name]:
                tensors.setdefault(name.replace(model, wanted), tensors[name].clone())
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def in_published_layout(model: Any) -> Any:
    """transformers transposes some tensors as it loads them, and does not undo that as it saves."""
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:
        return model
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    steps = [step for one in conversions for step in getattr(one, "operations", ())]
    if by_shape := [step for step in steps if getattr(step, "check_dims", False)]:
        for step in by_shape:
            step.check_dims = False
        # As in any model that was not loaded, no prefix was changed.
        model._weight_conversions = [c for c in conversions if type(c).__name__ != "PrefixChange"]
    return model
