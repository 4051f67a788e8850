"""How an embedding model says that its hidden states are pooled."""

import json

from vllm_compat.core.errors import Untested
from vllm_compat.core.files import read_text
from vllm_compat.inputs.models import Model
from vllm_compat_worker.comparing import POOLERS

DECLARED_MODES = {"cls_token": "cls", "mean_tokens": "mean", "lasttoken": "last"}
PLAIN_MODULES = ("Transformer", "Pooling", "Normalize")


def pooling_modes(model: Model) -> list[str]:
    """Return the modes that count as right: the one that is declared, or else every usual one."""
    if model.kind != "embed":
        return []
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
        raise Untested(
            "Its modules.json is not a sentence-transformers module list; save the model again."
        ) from None
    if extra := modules.keys() - set(PLAIN_MODULES):
        raise Untested(
            f"No reference covers its sentence-transformers module {min(extra)}; compare its results yourself."
        )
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
        raise Untested(
            f"No reference covers {' and '.join(modes)} pooling; compare its results yourself."
        )
    return modes
