"""Steps that reproductions repeat word for word.

Each function is pasted into scripts, so it may use only its arguments and the
names `json`, `torch`, `transformers`, `tokenizers` and `Path`.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers


def save_random_weights(folder: Path, auto_class: str, **trust: bool) -> None:
    config = transformers.AutoConfig.from_pretrained(folder, **trust)
    torch.manual_seed(0)
    loader = getattr(transformers, auto_class)
    model = (getattr(loader, "from_config", None) or loader._from_config)(config, **trust).float()
    for weight in model.parameters():  # Large enough that every layer matters.
        noise = torch.randn_like(weight)
        weight.data = (
            noise / weight.shape[-1] ** 0.5 if weight.ndim > 1 else weight.data + noise / 10
        )
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder / "saved", max_shard_size="999GB")
    (folder / "saved/model.safetensors").rename(folder / "model.safetensors")


def adopt_tensor_names(
    folder: Path, renamed: dict[str, str], dropped: list[str], added: dict[str, list[int]]
) -> None:
    from safetensors.torch import load, save_file

    built = load((folder / "model.safetensors").read_bytes())
    tensors = {renamed.get(name, name): built[name] for name in built if name not in dropped}
    tensors.update({name: torch.randn(shape) / 10 for name, shape in added.items()})
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def save_byte_tokenizer(folder: Path) -> None:
    words = ["<|end|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({w: i for i, w in enumerate(words)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    special = dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), words[0])
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **special}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def forward(model: Any, tokens: list[int], output: str) -> Any:
    with torch.no_grad():
        return getattr(model(input_ids=torch.tensor([tokens])), output)[0].float()
