"""Write checkpoints that a part of the check would pass, and their twins: hidden_faults.py FOLDER"""

import json
import sys
from pathlib import Path

import torch
from writing import SIZES, Sample, write_tensors

OUT = Path(sys.argv[1])


def compiled(name, family="Qwen2", **settings):
    """Its first fault is the prefix that torch.compile leaves, which a rename mends."""
    sample = Sample(OUT / name, family, **settings)
    sample.rename("^", "_orig_mod.")
    return sample


def finish(sample):
    sample.spell_as_transformers_4()
    sample.finish()


def adapter(name, base, module, height, **settings):
    (OUT / name).mkdir()
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 8, "lora_alpha": 16, **settings}
    config.update(base_model_name_or_path=base, target_modules=[module.rpartition(".")[2]])
    (OUT / name / "adapter_config.json").write_text(json.dumps(config))
    halves = {"A": torch.randn(8, SIZES["hidden_size"]), "B": torch.randn(height, 8) / 50}
    tensors = {f"base_model.model.{module}.lora_{half}.weight": t for half, t in halves.items()}
    write_tensors(OUT / name / "adapter_model.safetensors", tensors)


sample = compiled("and-nan")
sample.tensors["_orig_mod.model.norm.weight"] *= torch.nan
finish(sample)

sample = compiled("and-a-stray-token")
sample.added_tokens = ["<tool>"]
finish(sample)

# vLLM applies the key to any model, and transformers' Llama has no window.
sample = compiled("and-a-window", "Llama")
sample.config["sliding_window"] = 1024
finish(sample)

sample = compiled("and-a-tied-flag")
sample.config["tie_word_embeddings"] = True
finish(sample)

sample = Sample(OUT / "gpt2", "GPT2", num_key_value_heads=2)
sample.config["transformers_version"] = "4.43.0"
sample.finish()
adapter("for-llama", "owner/llama", "model.layers.0.self_attn.q_proj", 128)
adapter("for-gpt2", "gpt2", "transformer.h.0.attn.c_attn", 384, fan_in_fan_out=True)
