"""Make a random LoRA adapter for a miniature, and merge adapters, with PEFT.

A reproduction imports this module where PEFT is missing, and calls it in an overlay that has it.
"""

from __future__ import annotations

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers

from .. import protocol
from ..protocol import Json, implements
from .reference import forward, load_reference, trust_options, untie


@implements(protocol.add_adapter)
def add_adapter(folder: Path, model_class: str, trust: bool, design: Json) -> None:
    """Save one in `folder`/adapter that has the settings and the kinds of layer of the user's."""
    import peft

    settings, options = design["settings"], trust_options(model_class, trust)
    model = getattr(transformers, model_class).from_pretrained(folder, **options).float()
    layers = {name: re.sub(r"\.\d+\b", ".N", name) for name, _ in model.named_modules()}
    targets = {}  # The design has the rank and alpha for each kind of layer.
    for kind, rank_and_alpha in design["modules"].items():
        # transformers has moved the language model within those that also take images.
        moved = [n for n in layers if layers[n].endswith(kind[kind.find(".N.") :]) and "lang" in n]
        names = [name for name in layers if layers[name] == kind] or moved
        assert names, f"the model has no layer {kind}"
        targets.update(dict.fromkeys(names, rank_and_alpha))
    known = {field.name for field in dataclasses.fields(peft.LoraConfig) if field.init}
    config = peft.LoraConfig(**{key: settings[key] for key in known & settings.keys()})
    config.target_modules, config.init_lora_weights = set(targets) or config.target_modules, True
    config.rank_pattern = {name: r for name, (r, _) in targets.items() if r != config.r}
    config.alpha_pattern = {name: a for name, (_, a) in targets.items() if a != config.lora_alpha}
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, config)
    scale = config.lora_alpha / config.r ** (0.5 if config.use_rslora else 1) or 1
    for name, weight in adapted.named_parameters():  # Large enough that ignoring any would show.
        if weight.requires_grad:
            size = weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.1
            is_second_half = re.search(r"lora_(embedding_)?B", name)
            weight.data += torch.randn_like(weight) * (size / 3 / scale if is_second_half else size)
    # PiSSA and its kin change the base as the adapter loads.
    config.init_lora_weights = settings.get("init_lora_weights", True)
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)


def merge_adapter(base: Path, adapter: Path, folder: Path, auto_class: str, **options: Any) -> None:
    """Write the merged model to `folder`."""
    import peft

    model = getattr(transformers, auto_class).from_pretrained(base, **options)
    adapted = peft.PeftModel.from_pretrained(model, str(adapter))
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if any(type(layer).__module__.startswith("peft") for layer in (head, embeddings)):
        untie(model.config)
        shared = getattr(head, "base_layer", head)
        if isinstance(shared, torch.nn.Linear):  # Or merging into one would change the other.
            shared.weight = torch.nn.Parameter(shared.weight.clone())
    merged = adapted.merge_and_unload()
    merged.generation_config = transformers.GenerationConfig()
    merged.save_pretrained(folder)
    # The base's own files, which the release is known to read.
    for path in base.iterdir():
        if path.suffix in (".json", ".txt", ".model", ".jinja", ".py") and "index" not in path.name:
            (folder / path.name).write_bytes(path.read_bytes())
    config = json.loads((base / "config.json").read_bytes())
    if not merged.config.tie_word_embeddings:
        for part in (config, config.get("text_config", config)):
            part["tie_word_embeddings"] = False
    (folder / "config.json").write_text(json.dumps(config, indent=2))


@implements(protocol.try_merge)
def try_merge(folder: Path, into: Path, model_class: str, trust: bool) -> None:
    """Merge the miniature's adapter into it. Raises unless the result answers as PEFT does."""
    options = {"torch_dtype": torch.float32, **trust_options(model_class, trust)}
    merge_adapter(folder, folder / "adapter", into, model_class, **options)
    adapted, _ = load_reference(folder, model_class, "float32", trust, False, folder / "adapter")
    merged, _ = load_reference(into, model_class, "float32", trust, False, None)
    output = "last_hidden_state" if merged.base_model is merged else "logits"
    first, second = (forward(model, [5, 6, 7], output) for model in (adapted, merged))
    if not torch.allclose(first, second, atol=1e-3):
        raise NotImplementedError("PEFT's merge differs from its adapter")
