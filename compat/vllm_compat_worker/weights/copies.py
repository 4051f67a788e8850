"""Write a repaired copy of a checkpoint. The original is only ever read."""

from __future__ import annotations

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .hollow import write_files
from .names import Rule, lora_pairs, renamed

WEIGHT_ENDINGS = (".safetensors", ".bin", ".pt", ".pth", ".index.json")


def write_repaired(
    source: Path,
    folder: Path,
    files: Sequence[str],
    written: dict[str, Any],
    renames: Sequence[Rule] = (),
    dropped: Sequence[str] = (),
    lora_scale: float | None = None,
) -> None:
    """Write the tensors of `files` to `folder` as safetensors, one file in memory at a time."""
    from safetensors.torch import save_file

    for path in source.iterdir():
        if path.is_file() and not path.name.endswith(WEIGHT_ENDINGS):
            shutil.copyfile(path, folder / path.name)
        elif path.is_dir() and (path.name[0].isdigit() or path.name.endswith("templates")):
            shutil.copytree(path, folder / path.name, dirs_exist_ok=True)
    write_files(folder, written)
    is_adapter = files[0].startswith("adapter_model") and not (source / "config.json").exists()
    if not is_adapter:  # With this file, transformers would take the copy for an adapter.
        (folder / "adapter_config.json").unlink(missing_ok=True)

    def read(file: str) -> dict[str, Any]:
        return {renamed(name, renames): tensor for name, tensor in _load(source / file).items()}

    lora = {n: t for file in files if lora_scale for n, t in _lora_tensors(read(file)).items()}
    gone = {renamed(name, renames) for name in dropped} | set(lora)
    index = {}
    for number, file in enumerate(files, start=1):
        tensors = {name: tensor for name, tensor in read(file).items() if name not in gone}
        for module, pair in lora_pairs(lora).items():
            if (weight := tensors.get(f"{module}.weight")) is not None:
                change = lora[pair["B"]].float() @ lora[pair["A"]].float() * lora_scale
                tensors[f"{module}.weight"] = (weight.float() + change).to(weight.dtype)
        target = "adapter_model.safetensors" if is_adapter else "model.safetensors"
        if len(files) > 1:
            target = f"model-{number:05}-of-{len(files):05}.safetensors"
        # A pickle's tensors may share memory, which safetensors refuses.
        apart = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        save_file(apart, folder / target, metadata={"format": "pt"})
        index.update(dict.fromkeys(tensors, target))
    if len(files) > 1:
        listing = {"metadata": {}, "weight_map": index}
        (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2))


def _lora_tensors(tensors: dict[str, Any]) -> dict[str, Any]:
    return {name: tensors[name] for pair in lora_pairs(tensors).values() for name in pair.values()}


def _load(path: Path) -> dict[str, Any]:
    import torch
    from safetensors.torch import load_file

    if path.suffix == ".safetensors":
        return dict(load_file(path))
    state = torch.load(path, map_location="cpu", weights_only=True)
    return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
