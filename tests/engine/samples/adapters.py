"""Write a `base`, and LoRA adapters for it as trainers leave them: adapters.py FOLDER"""

import copy
import json
import sys
from pathlib import Path

import torch
from writing import PROMPTS, Sample, write_answers, write_tensors

OUT = Path(sys.argv[1])
PREFIX = "base_model.model."
base = Sample(OUT / "base")
base.spell_as_transformers_4()
base.finish()


def adapter(name, targets=("q_proj", "v_proj"), layers=range(3), change=None, **settings):
    """The answers come from adding each product to its layer by hand, as LoRA is defined."""
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": targets, **settings}
    config.update(task_type="CAUSAL_LM", base_model_name_or_path=str(base.folder))
    file = config.pop("file", "adapter_model.safetensors")
    model, tensors = copy.deepcopy(base.model), {}
    for path, layer in model.named_modules():
        if path.endswith(targets) and int(path.split(".")[2]) in layers:
            rank = own_value(config, "rank_pattern", path) or config["r"]
            alpha = own_value(config, "alpha_pattern", path) or config["lora_alpha"]
            height, width = layer.weight.shape
            first, second = torch.randn(rank, width) / width**0.5, torch.randn(height, rank) / 20
            layer.weight.data += (
                alpha / rank ** (0.5 if "use_rslora" in config else 1) * second @ first
            )
            tensors[f"{PREFIX}{path}.lora_A.weight"] = first
            tensors[f"{PREFIX}{path}.lora_B.weight"] = second
            if "use_dora" in config:
                length = layer.weight.data.norm(dim=1)
                tensors[f"{PREFIX}{path}.lora_magnitude_vector"] = 2 * length
                layer.weight.data *= 2
    if "modules_to_save" in config:
        model.lm_head.weight.data += torch.randn_like(model.lm_head.weight) / 10
        tensors[f"{PREFIX}lm_head.weight"] = model.lm_head.weight.data
    folder = OUT / name
    folder.mkdir()
    write_tensors(folder / file, change(tensors) if change else tensors)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    write_answers(folder, model, PROMPTS)


def own_value(config, key, path):
    return next((value for end, value in config.get(key, {}).items() if path.endswith(end)), None)


def renaming(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


def each(part, change):
    return lambda tensors: {n: change(t) if part in n else t for n, t in tensors.items()}


adapter("sound")
adapter("sound-on-the-last-layer", ("up_proj", "down_proj", "o_proj"), [2], layers_to_transform=[2])
adapter("sound-pickled", file="adapter_model.bin")
adapter("sound-rank-stabilized", use_rslora=True)
adapter("rank-64", r=64)
adapter("other-prefix", change=renaming("model.layers", "model.language_model.layers"))
adapter("saved-with-its-name", change=renaming(".weight", ".default.weight"))
adapter("compiled", change=renaming(PREFIX, f"{PREFIX}_orig_mod."))
adapter("alpha-for-one-layer", alpha_pattern={"layers.2.self_attn.v_proj": 128})
adapter("rank-for-one-kind", rank_pattern={"v_proj": 2})
adapter("dora", use_dora=True)
adapter("with-its-own-head", modules_to_save=["lm_head"])
adapter("for-a-narrower-base", change=each("lora_A", lambda tensor: tensor[:, :64]))
adapter("for-a-deeper-base", change=renaming("layers.2", "layers.7"))
adapter("diverged", change=each("1.self_attn.v_proj.lora_B", lambda tensor: tensor * torch.nan))
adapter("never-gathered", change=each("lora", lambda tensor: tensor.new_empty(0)))
adapter("empty", change=lambda tensors: {})
