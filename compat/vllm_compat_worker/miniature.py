"""Make the folder that vLLM loads: the model's own files, with small seeded weights."""

from __future__ import annotations

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

from .crashes import describe
from .plain import (
    adopt_tensor_names,
    forward,
    load_reference,
    merge_adapter,
    save_byte_tokenizer,
    save_random_adapter,
    save_random_weights,
)
from .published import complete
from .shrinking import Config, shrink

GENERATED_TEMPLATE = """\
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for m in messages %}{{ m.role }}:{% for tool in m.tools or [] %}{{ tool | tojson }}{% endfor %}{{ "" }}
{% if m.content is string %}{{ m.content }}
{% else %}{% for part in m.content or [] %}{{ part.text }}{% endfor %}{% endif %}
{% for call in m.tool_calls or [] %}{% set given = call.function.arguments %}
{{ call.function.name }}{{ given if given is string else given | tojson }}
{% endfor %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"""
SMALL_VOCABULARY = 512
TOKEN_KEY = re.compile(r"_token_(id|ids|index)$")


def default_config(architecture: str, overrides: Config) -> Config | None:
    """transformers' own config for the class, or None if it has no such class."""
    model_class = getattr(transformers, architecture, None)
    if getattr(model_class, "config_class", None) is None:
        return None
    config: Config = json.loads(model_class.config_class().to_json_string())  # type: ignore[union-attr]
    config = complete(config)
    _name_language_model(config.get("text_config") or {})
    _cut_vocabulary(config, {})
    return {**config, "architectures": [architecture], **overrides}


def _name_language_model(text: Config) -> None:
    """vLLM looks the inner model up by its class, where transformers goes by its type."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as classes

    if not text.get("architectures") and text.get("model_type") in classes:
        text["architectures"] = [classes[text["model_type"]]]


def _cut_vocabulary(config: Config, moved: dict[int, int]) -> None:
    """Ids beyond the smaller vocabulary move to its end, and stay apart from each other."""

    def fitted(token: Any) -> Any:
        if isinstance(token, list):
            return [fitted(one) for one in token]
        if type(token) is not int or token < 4:
            return token
        return moved.setdefault(token, SMALL_VOCABULARY - 1 - len(moved))

    for key, value in config.items():
        if isinstance(value, dict) and key.endswith("_config"):
            _cut_vocabulary(value, moved)
        elif TOKEN_KEY.search(key):
            config[key] = fitted(value)
        elif "vocab_size" in key and type(value) is int and value > SMALL_VOCABULARY:
            config[key] = SMALL_VOCABULARY


def generate_tokenizer(folder: str, with_template: bool) -> None:
    """Without `with_template`, any template that the folder already has is kept."""
    path = Path(folder, "tokenizer_config.json")
    own = json.loads(path.read_bytes()).get("chat_template") if path.exists() else None
    save_byte_tokenizer(Path(folder))
    template = GENERATED_TEMPLATE if with_template else own
    path.write_text(json.dumps({**json.loads(path.read_bytes()), "chat_template": template}))


def write_config(folder: str, config: Config, size: str, trust: bool) -> dict[str, Any]:
    """Write `config.json`, at this `size`, and say whether transformers can read it."""
    path = Path(folder, "config.json")
    path.write_text(json.dumps(config))
    defaults, unreadable = {}, None
    try:
        loaded = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
        defaults = json.loads(loaded.to_json_string(use_diff=False))
    except Exception as error:
        unreadable = describe(error)
    if size != "full":
        config = shrink(config, defaults, narrow=size != "wide", shallow=size != "deep")
        if size == "tiny":
            config = {**{k: v for k, v in defaults.items() if TOKEN_KEY.search(k) and v}, **config}
            _cut_vocabulary(config, {})
        path.write_text(json.dumps(config, indent=1))
    return {"config": config, "defaults": defaults, "unreadable": unreadable}


def find_class(config: Config, trust: bool) -> str | None:
    """The name under which transformers offers this checkpoint's architecture."""
    architecture = config["architectures"][0]
    for auto_class, target in config.get("auto_map", {}).items() if trust else ():
        if isinstance(target, str) and target.endswith(f".{architecture}"):
            return str(auto_class)
    return architecture if hasattr(transformers, architecture) else None


def add_weights(folder: str, model_class: str, trust: bool, untied: bool = False) -> None:
    save_random_weights(Path(folder), model_class, untied, **trust_options(model_class, trust))
    shutil.rmtree(Path(folder, "saved"))


def add_adapter(
    folder: str, trust: bool, model_class: str, settings: Config, modules: dict[str, Any]
) -> None:
    options = trust_options(model_class, trust)
    save_random_adapter(Path(folder), model_class, settings, modules, **options)


def merge(folder: str, into: str, model_class: str, trust: bool) -> None:
    """Merge the miniature's adapter into it. Raises unless the result answers as PEFT does."""
    base = Path(folder)
    options: dict[str, Any] = {"torch_dtype": torch.float32, **trust_options(model_class, trust)}
    merge_adapter(base, base / "adapter", Path(into), model_class, **options)
    adapted, _ = load_reference(base, model_class, adapter=base / "adapter", **options)
    merged, _ = load_reference(Path(into), model_class, **options)
    output = "last_hidden_state" if merged.base_model is merged else "logits"
    first, second = (forward(model, [5, 6, 7], output) for model in (adapted, merged))
    if not torch.allclose(first, second, atol=1e-3):
        raise ValueError("PEFT's merge differs from its adapter")


def rename_tensors(folder: str, changes: dict[str, Any]) -> None:
    adopt_tensor_names(Path(folder), **changes)


def count_parameters(folder: str, model_class: str, trust: bool) -> int:
    """Building the model also shows whether its config is sound."""
    return sum(weight.numel() for weight in build_empty(folder, model_class, trust).parameters())


def build_empty(folder: str, model_class: str, trust: bool) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    loader = getattr(transformers, model_class)
    build = getattr(loader, "from_config", None) or loader._from_config
    with torch.device("meta"):
        return build(config, **trust_options(model_class, trust))


def trust_options(model_class: str, trust: bool) -> dict[str, bool]:
    return {"trust_remote_code": True} if trust and model_class.startswith("Auto") else {}
