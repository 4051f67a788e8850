"""The tensors that transformers would save for a config."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from .. import protocol
from ..protocol import implements
from .miniature import build_empty, find_class


@implements(protocol.expected_tensors)
def expected_tensors(folder: Path, config: dict[str, Any], trust: bool) -> dict[str, Any] | None:
    """`folder` is ours, and has the model's small files. None if transformers lacks the class."""
    if (model_class := find_class(config, trust)) is None:
        return None
    path = folder / "config.json"
    original = path.read_bytes()
    path.write_text(json.dumps(config))
    try:
        model = build_empty(folder, model_class, trust)
    finally:
        path.write_bytes(original)
    first_names: dict[int, str] = {}
    tied = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if first_names.setdefault(id(parameter), name) != name:
            tied[name] = first_names[id(parameter)]
    state = model.state_dict()

    def saved(names: Any) -> dict[str, Any]:
        return _as_saved(model, {name: state[name] for name in names})

    def saved_name(name: str) -> str:
        return next(iter(saved([name])))

    return {
        "shapes": {n: list(t.shape) for n, t in saved(n for n in state if n not in tied).items()},
        "tied": {saved_name(name): saved_name(first) for name, first in tied.items()},
    }


def _as_saved(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """transformers renames and fuses some tensors in memory, and undoes that as it saves."""
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:
        rules = getattr(model, "_checkpoint_conversion_mapping", {})
        return {_name_before(name, rules): tensor for name, tensor in state.items()}
    return dict(revert_weight_conversion(model, state))


def _name_before(name: str, rules: dict[str, str]) -> str:
    for expression, prefix in rules.items():
        if name.startswith(prefix):
            return re.sub(r"\(.*\)|[\\^]", "", expression) + name[len(prefix) :]
    return name
