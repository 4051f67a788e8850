"""The results that count as right for a pooling model, given what transformers computes."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from typing import Any

from ..errors import Untested
from ..files import read_text
from ..subjects.models import Model
from .numbers import shape

Vector = list[float]
POOLERS: dict[str, Callable[[list[Vector]], Vector]] = {
    "last": lambda states: states[-1],
    "cls": lambda states: states[0],
    "mean": lambda states: [sum(column) / len(states) for column in zip(*states, strict=True)],
}
DECLARED_MODES = {"cls_token": "cls", "mean_tokens": "mean", "lasttoken": "last"}
PLAIN_MODULES = ("Transformer", "Pooling", "Normalize")


def score_forms(logits: list[Any]) -> dict[str, Any]:
    """Each activation that keeps the information. A softmax over one label does not."""
    forms = {"logits": logits, "sigmoid": _by_vector(_sigmoid, logits)}
    if shape(logits)[-1] > 1:
        forms["softmax"] = _by_vector(_softmax, logits)
    return forms


def embedding_forms(states: list[list[Vector]], modes: list[str]) -> dict[str, Any]:
    return {
        f"{mode} pooling": direction([POOLERS[mode](tokens) for tokens in states]) for mode in modes
    }


def direction(vectors: Any) -> Any:
    """Scale to a root mean square of 1, so that one tolerance suits every width."""

    def scaled(vector: Vector) -> Vector:
        size = math.hypot(*vector) / math.sqrt(len(vector)) or 1
        return [value / size for value in vector]

    return _by_vector(scaled, vectors)


def pooling_modes(model: Model) -> list[str]:
    """What the options or the checkpoint ask for. Where neither says, any usual mode is right."""
    for name, pooler in model.options.items():
        if name.endswith("pooler_config") and isinstance(pooler, dict):
            if asked := pooler.get("pooling_type") or pooler.get("seq_pooling_type"):
                return _comparable([str(asked).lower()])
    if model.folder is None or not model.has("modules.json"):
        return list(POOLERS)
    try:
        listed = json.loads(read_text(model.folder / "modules.json", "module list"))
        modules = {entry["type"].rpartition(".")[2]: entry["path"] for entry in listed}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise Untested("Its modules.json is not a sentence-transformers module list.") from None
    if extra := modules.keys() - set(PLAIN_MODULES):
        raise Untested(f"No reference covers its sentence-transformers module {min(extra)}.")
    config = model.optional_json(f"{modules.get('Pooling')}/config.json")
    modes = [
        key.removeprefix("pooling_mode_")
        for key, on in config.items()
        if on is True and "_mode_" in key
    ]
    modes += [config["pooling_mode"]] if isinstance(config.get("pooling_mode"), str) else []
    return (
        _comparable([DECLARED_MODES.get(mode, mode) for mode in modes]) if modes else list(POOLERS)
    )


def _comparable(modes: list[str]) -> list[str]:
    if len(modes) > 1 or modes[0] not in POOLERS:
        raise Untested(f"No reference covers {' and '.join(modes)} pooling.")
    return modes


def _by_vector(function: Callable[[Vector], Vector], values: Any) -> Any:
    if len(shape(values)) > 1:
        return [_by_vector(function, inner) for inner in values]
    return function(values)


def _sigmoid(vector: Vector) -> Vector:
    return [(1 + math.tanh(value / 2)) / 2 for value in vector]


def _softmax(vector: Vector) -> Vector:
    powers = [math.exp(value - max(vector)) for value in vector]
    return [power / sum(powers) for power in powers]
