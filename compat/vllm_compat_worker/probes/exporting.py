"""Make a LoRA adapter with PEFT, and merge it as an exporter does."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

from .. import protocol
from ..protocol import implements
from .reference import forward, trust_options

RANK = 8


@implements(protocol.make_adapter)
def make_adapter(folder: Path, model_class: str, trust: bool, settings: dict[str, Any]) -> None:
    """Beside `folder`/base, write the `adapter`, and as `reference` a model that equals PEFT's."""
    import peft

    base, options = folder / "base", trust_options(model_class, trust)
    loader = getattr(transformers, model_class)
    model = loader.from_pretrained(base, torch_dtype=torch.float32, **options)
    targets = {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D") and ("attn" in name or "attention" in name)
    }
    torch.manual_seed(0)
    # PEFT's own start changes nothing, so an ignored adapter would go unnoticed.
    usual = {"r": RANK, "lora_alpha": 2 * RANK, "target_modules": sorted(targets - {"dense"})}
    config = peft.LoraConfig(**{**usual, **settings}, init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).eval()
    adapted.save_pretrained(folder / "adapter")
    output = "last_hidden_state" if model.base_model is model else "logits"
    before = forward(adapted, [5, 6, 7], output)
    merged = adapted.merge_and_unload()
    if not torch.allclose(before, forward(merged, [5, 6, 7], output), atol=1e-3):
        raise NotImplementedError("PEFT's merge differs from its adapter")
    reference = folder / "reference"
    shutil.copytree(base, reference, ignore=shutil.ignore_patterns("*.safetensors*", "*.bin*"))
    merged.generation_config = transformers.GenerationConfig()
    merged.save_pretrained(reference / "saved", max_shard_size="999GB")
    (reference / "saved/model.safetensors").rename(reference / "model.safetensors")
    shutil.rmtree(reference / "saved")


@implements(protocol.merge_with_llamafactory)
def merge_with_llamafactory(folder: Path, template: str, trust: bool) -> None:
    """What `llamafactory-cli export` runs."""
    from llamafactory.hparams import ModelArguments
    from llamafactory.train.tuner import export_model

    optional = {"infer_dtype": "float32", "export_legacy_format": False, "trust_remote_code": trust}
    fields = ModelArguments.__dataclass_fields__
    places = {
        "model_name_or_path": "base",
        "adapter_name_or_path": "adapter",
        "export_dir": "merged",
    }
    export_model(
        {
            "template": template,
            "finetuning_type": "lora",
            **{name: str(folder / place) for name, place in places.items()},
            **{name: value for name, value in optional.items() if name in fields},
        }
    )
