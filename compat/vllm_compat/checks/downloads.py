"""How a reproduction gets at a model's files."""

from vllm_compat.inputs.models import Model
from .script import literal


def folder_code(model: Model, with_weights: bool) -> str:
    """Return a Python expression for the model's folder, which downloads a model of the hub."""
    if model.on_hub and model.snapshot:
        return f"from_hub({model.source!r}, {literal(model.snapshot.files(with_weights))})"
    return f"Path({str(model.folder)!r})"
