"""How a reproduction gets at a model's own files."""

from vllm_compat.inputs.hub import SMALL_FILES
from vllm_compat.inputs.models import Model
from vllm_compat.inputs.weights import Weights
from .script import literal


def folder_code(model: Model, with_weights: bool) -> str:
    """Return a Python expression for the model's folder, which downloads a model of the hub."""
    assert model.folder is not None
    if not model.on_hub:
        return f"Path({str(model.folder)!r})"
    patterns = [*SMALL_FILES, *(Weights(model).files if with_weights else ())]
    arguments = (
        f"{model.source!r}, revision={model.folder.name!r}, allow_patterns={literal(patterns)}"
    )
    return f"Path(huggingface_hub.snapshot_download({arguments}))"
