"""The names and shapes of a checkpoint's tensors, from its safetensors headers alone."""

from __future__ import annotations

import json
from pathlib import Path

from ..errors import Untested
from . import hub
from .models import Model

Shapes = dict[str, list[int]]
MAX_HEADER_BYTES = 100_000_000


def checkpoint_shapes(model: Model) -> Shapes:
    """Empty where there are no safetensors files."""
    if model.folder is None:
        return {}
    if model.on_hub:
        return hub.tensor_shapes(model.source, model.folder.name)
    files = sorted(model.folder.glob("model*.safetensors"))
    return {name: shape for file in files for name, shape in file_shapes(file).items()}


def file_shapes(path: Path) -> Shapes:
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(length if length < MAX_HEADER_BYTES else 0))
            return {
                name: entry["shape"] for name, entry in header.items() if name != "__metadata__"
            }
        except (ValueError, KeyError, TypeError, AttributeError):
            raise Untested(
                f"{path.name} is not a safetensors file; was it fully downloaded?"
            ) from None
