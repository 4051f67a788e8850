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


def save_random_weights(folder: Path, auto_class: str, untied: bool = False, **trust: bool) -> None:
    config = transformers.AutoConfig.from_pretrained(folder, **trust)
    for part in (config, getattr(config, "text_config", config)) if untied else ():
        part.tie_word_embeddings = False
    torch.manual_seed(0)
    loader = getattr(transformers, auto_class)
    model = (getattr(loader, "from_config", None) or loader._from_config)(config, **trust).float()
    for weight in model.parameters():  # Large enough that every layer matters.
        if weight.ndim > 1:
            weight.data.normal_(std=weight.shape[-1] ** -0.5)
        else:
            weight.data += torch.randn_like(weight) / 10
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder / "saved", max_shard_size="999GB")
    (folder / "saved/model.safetensors").rename(folder / "model.safetensors")


def save_random_adapter(
    folder: Path, auto_class: str, settings: dict[str, Any], modules: dict[str, Any], **trust: bool
) -> None:
    import dataclasses
    import re

    import peft

    model = getattr(transformers, auto_class).from_pretrained(folder, **trust).float()
    layers = {name: re.sub(r"\.\d+\b", ".N", name) for name, _ in model.named_modules()}
    targets = {}  # `modules` has the rank and alpha for each kind of layer.
    for kind, rank_and_alpha in modules.items():
        # transformers has moved the language model within those that also take images.
        moved = [n for n in layers if layers[n].endswith(kind[kind.find(".N.") :]) and "lang" in n]
        names = [name for name in layers if layers[name] == kind] or moved
        assert names, f"the model has no layer {kind}"
        targets.update(dict.fromkeys(names, rank_and_alpha))
    known = {field.name for field in dataclasses.fields(peft.LoraConfig) if field.init}
    config = peft.LoraConfig(**{key: settings[key] for key in known & settings.keys()})
    config.target_modules, config.init_lora_weights = set(targets), True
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


def load_reference(
    folder: Path, auto_class: str, untied: bool = False, adapter: Any = None, **options: Any
) -> Any:
    trust = {key: options[key] for key in options.keys() & {"trust_remote_code"}}
    if untied:
        options["config"] = config = transformers.AutoConfig.from_pretrained(folder, **trust)
        getattr(config, "text_config", config).tie_word_embeddings = False
        config.tie_word_embeddings = False
    # The fused implementations leave out soft caps and sinks.
    options.update(attn_implementation="eager", output_loading_info=True)
    model, report = getattr(transformers, auto_class).from_pretrained(folder, **options)
    if adapter:
        import peft

        model = peft.PeftModel.from_pretrained(model, str(adapter)).get_base_model()
    return model.eval(), report


def merge_adapter(base: Path, adapter: Path, folder: Path, auto_class: str, **options: Any) -> None:
    import peft

    model = getattr(transformers, auto_class).from_pretrained(base, **options)
    adapted = peft.PeftModel.from_pretrained(model, str(adapter))
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if any(type(layer).__module__.startswith("peft") for layer in (head, embeddings)):
        for part in (model.config, getattr(model.config, "text_config", model.config)):
            part.tie_word_embeddings = False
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
        config["tie_word_embeddings"] = config.get("text_config", config)["tie_word_embeddings"] = (
            False
        )
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def switch_libraries(overlay: str, pins: list[str], set_aside: Any = {}) -> Any:  # noqa: B006
    import importlib
    import subprocess
    import sys

    if not Path(overlay).is_dir():
        install = ["uv", "pip", "install", "--no-deps", "--python", sys.executable, "--target"]
        subprocess.run([*install, overlay, *pins], check=True)
    # Each call swaps the imported libraries with the other set, which vLLM must not see.
    packages = {path.stem for path in Path(overlay).iterdir()}
    leaving = [name for name in sys.modules if name.partition(".")[0] in packages]
    arriving = {name: set_aside.pop(name) for name in list(set_aside)}
    set_aside.update({name: sys.modules.pop(name) for name in leaving})
    sys.modules.update(arriving)
    sys.path[:] = (
        [p for p in sys.path if p != overlay] if overlay in sys.path else [overlay, *sys.path]
    )
    return importlib.import_module("transformers")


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
