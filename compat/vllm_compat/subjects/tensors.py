"""The names and shapes of a checkpoint's tensors, from its safetensors headers alone."""

from __future__ import annotations

import json
import re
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
    shapes = {name: shape for file in files for name, shape in file_shapes(file).items()}
    promised = model.optional_json("model.safetensors.index.json").get("weight_map")
    if (
        files
        and isinstance(promised, dict)
        and (lacking := sorted(promised.keys() - shapes.keys()))
    ):
        # A missing shard may hold only layers that a miniature leaves out, so move the gap there.
        return {name: s for name, s in shapes.items() if pattern(name) != pattern(lacking[0])}
    return shapes


def pattern(name: str) -> str:
    """The same for one tensor of every layer."""
    return re.sub(r"\d+", "N", name)


def file_shapes(path: Path) -> Shapes:
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(length if length < MAX_HEADER_BYTES else 0))
            header.pop("__metadata__", None)
            return {name: list(map(int, entry["shape"])) for name, entry in header.items()}
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError):
            raise Untested(
                f"{path.name} is not a safetensors file; was it fully downloaded?"
            ) from None
