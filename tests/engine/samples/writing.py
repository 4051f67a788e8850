"""Helpers for the scripts that write sample checkpoints. They run under transformers 5."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

PROMPTS = [[20, 31, 42], list(range(100, 140)), [7] * 12 + [250, 9]]
SIZES = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


class Sample:
    """A sound checkpoint, to be changed and then saved. Its model stays as its author meant it."""

    def __init__(self, folder, family="Qwen2", **settings):
        torch.manual_seed(len(family))
        config = getattr(transformers, f"{family}Config")(**{**SIZES, **settings})
        config._attn_implementation = "eager"
        self.model = transformers.AutoModelForCausalLM.from_config(config).eval()
        for weight in self.model.parameters():
            spread = weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.1
            weight.data = (weight.data + torch.randn_like(weight) * spread).bfloat16().float()
        self.folder, self.prompts = Path(folder), list(PROMPTS)
        self.tensors = {name: t.data.bfloat16() for name, t in self.model.named_parameters()}
        self.config = json.loads(config.to_json_string())
        self.config.update(architectures=[type(self.model).__name__], dtype="bfloat16")
        self.added_tokens, self.pad_token, self.has_weights = [], None, False
        self.folder.mkdir(parents=True)

    def spell_as_transformers_4(self):
        self.config.pop("layer_types", None)
        self.config["rope_theta"] = self.config.pop("rope_parameters")["rope_theta"]
        self.config["torch_dtype"] = self.config.pop("dtype")
        self.config["transformers_version"] = "4.43.0"

    def rename(self, old, new):
        self.tensors = {(f"^{n}".replace(old, new)).lstrip("^"): t for n, t in self.tensors.items()}

    def drop(self, part):
        self.tensors = {name: t for name, t in self.tensors.items() if part not in name}

    def write(self, name="model.safetensors", tensors=None, **options):
        self.has_weights = True
        return write_tensors(self.folder / name, tensors or self.tensors, **options)

    def write_shards(self, count=3, index=True, suffix="safetensors"):
        stem = "model" if suffix == "safetensors" else "pytorch_model"
        files, where, names = [], {}, list(self.tensors)
        for number in range(count):
            file = f"{stem}-{number + 1:05}-of-{count:05}.{suffix}"
            own = names[number * len(names) // count : (number + 1) * len(names) // count]
            files.append(self.write(file, {name: self.tensors[name] for name in own}))
            where.update(dict.fromkeys(own, file))
        if index:
            self.write_json(f"{stem}.{suffix}.index.json", {"metadata": {}, "weight_map": where})
        return files

    def write_json(self, name, content):
        (self.folder / name).write_text(json.dumps(content))

    def finish(self):
        if not self.has_weights:
            self.write()
        self.write_json("config.json", self.config)
        write_tokenizer(self.folder, self.added_tokens, self.pad_token)
        write_answers(self.folder, self.model, self.prompts)


def write_tensors(path, tensors, **options):
    if path.suffix == ".safetensors":
        apart = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        save_file(apart, path, metadata={"format": "pt"})
    else:
        torch.save(tensors, path, **options)
    return path


def write_tokenizer(folder, added=(), pad_token=None):
    """Bytes, and then spare words up to the size of the vocabulary."""
    words = ["<|end|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    words += [f"<spare{n}>" for n in range(SIZES["vocab_size"] - len(words))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({w: n for n, w in enumerate(words)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([words[0], *added])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    settings.update(dict.fromkeys(("bos_token", "eos_token", "unk_token"), words[0]))
    settings["pad_token"] = pad_token or words[0]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_answers(folder, model, prompts):
    """The log-probabilities of each prompt's next token, beside the sample's folder."""
    with torch.no_grad():
        logits = [model(torch.tensor([prompt])).logits[0, -1] for prompt in prompts]
    meant = {"prompts": prompts, "answers": [row.log_softmax(-1).tolist() for row in logits]}
    folder.with_name(f"{folder.name}.meant.json").write_text(json.dumps(meant))
