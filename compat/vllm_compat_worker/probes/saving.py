"""Save a model's tensors as its published checkpoints have them."""

from __future__ import annotations

from typing import Any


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
