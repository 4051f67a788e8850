"""Write small checkpoints that take images: sound ones, and twins with one fault each.

They are spelt as transformers 4.49 saved them, which every release since can read.
"""

import json
import shutil
import sys
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

SPECIAL = ["<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
SPECIAL += ["<image>", "<|spare|>"]
END, START, STOP, IMAGE, VIDEO, LLAVA_IMAGE, SPARE = range(256, 256 + len(SPECIAL))
TEMPLATE = (
    "{% for m in messages %}{{ m['role'] }}: {% if m['content'] is string %}{{ m['content'] }}"
    "{% else %}{% for part in m['content'] %}{% if part['type'] == 'text' %}{{ part['text'] }}"
    "{% else %}PLACEHOLDER{% endif %}{% endfor %}{% endif %}<|endoftext|>{% endfor %}assistant:"
)
TEXT = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
    "rope_theta": 10000.0,
    "bos_token_id": END,
    "eos_token_id": END,
}
QWEN = {
    **TEXT,
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "model_type": "qwen2_5_vl",
    "rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]},
    "vision_start_token_id": START,
    "vision_end_token_id": STOP,
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_config": {
        "depth": 2,
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_heads": 2,
        "out_hidden_size": 128,
        "fullatt_block_indexes": [1],
        "patch_size": 14,
        "spatial_merge_size": 2,
    },
}
SCALING = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.3, 0.25, 0.2]}
QWEN_FILES = {
    "preprocessor_config.json": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen2_5_VLProcessor",
        **SCALING,
        "min_pixels": 3136,
        "max_pixels": 50176,
        "patch_size": 14,
        "merge_size": 2,
    }
}
LLAVA = {
    "architectures": ["LlavaForConditionalGeneration"],
    "model_type": "llava",
    "image_token_index": LLAVA_IMAGE,
    "text_config": {**TEXT, "model_type": "llama", "architectures": ["LlamaForCausalLM"]},
    "vision_config": {
        "model_type": "clip_vision_model",
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "image_size": 56,
        "patch_size": 14,
    },
}
LLAVA_FILES = {
    "preprocessor_config.json": {
        "image_processor_type": "CLIPImageProcessor",
        "processor_class": "LlavaProcessor",
        **SCALING,
        "size": {"shortest_edge": 56},
        "crop_size": {"height": 56, "width": 56},
    },
    "processor_config.json": {
        "processor_class": "LlavaProcessor",
        "patch_size": 14,
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    },
}


def write(folder, config, files, placeholder, tokenizer_class):
    folder.mkdir()
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({w: i for i, w in enumerate(letters)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = {"chat_template": TEMPLATE.replace("PLACEHOLDER", placeholder)}
    roles = dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), SPECIAL[0])
    saved = {
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
        "transformers_version": "4.49.0",
    }
    files = {
        **files,
        "config.json": {**config, **saved},
        "chat_template.json": template,
        "tokenizer_config.json": {"tokenizer_class": tokenizer_class, **roles, **template},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    torch.manual_seed(0)
    model_class = getattr(transformers, config["architectures"][0])
    model = model_class(transformers.AutoConfig.from_pretrained(folder))
    tensors = {published(n, config): t.data.clone() for n, t in model.named_parameters()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def published(name, config):
    if config is QWEN:
        return name.replace("model.visual.", "visual.").replace(".language_model.", ".")
    name = name.removeprefix("model.").replace("language_model.", "language_model.model.")
    name = name.replace("lm_head", "language_model.lm_head").replace(".vision_model.", ".")
    return name.replace("vision_tower.", "vision_tower.vision_model.")


def twin(sound, name, file=None, **changes):
    folder = shutil.copytree(sound, sound.with_name(name))
    if changes:
        (folder / file).write_text(
            json.dumps({**json.loads((folder / file).read_text()), **changes})
        )
    elif file:
        (folder / file).unlink()
    return folder


def main(root):
    around = "<|vision_start|><|image_pad|><|vision_end|>"
    qwen = write(root / "sound-qwen", QWEN, QWEN_FILES, around, "Qwen2Tokenizer")
    twin(qwen, "wrong-image-token", "config.json", image_token_id=SPARE)
    twin(qwen, "no-processor", "preprocessor_config.json")
    twin(qwen, "wrong-merge-size", "preprocessor_config.json", merge_size=1)
    twin(qwen, "wrong-patch-size", "preprocessor_config.json", patch_size=16)
    twin(qwen, "outdated-processor", "preprocessor_config.json", image_processor_type="Gone")
    own = {k: v for k, v in QWEN_FILES["preprocessor_config.json"].items() if k not in SCALING}
    (twin(qwen, "unstated-scaling") / "preprocessor_config.json").write_text(json.dumps(own))
    path = twin(qwen, "names-of-4.52") / "model.safetensors"
    renamed = {
        name.replace("model.", "model.language_model.").replace("visual.", "model.visual."): tensor
        for name, tensor in load_file(qwen / path.name).items()
    }
    save_file(renamed, path, metadata={"format": "pt"})
    llava = write(root / "sound-llava", LLAVA, LLAVA_FILES, "<image>", "PreTrainedTokenizerFast")
    twin(llava, "llava-wrong-image-token", "config.json", image_token_index=SPARE)
    twin(
        llava, "llava-miscounting-processor", "processor_config.json", num_additional_image_tokens=0
    )


main(Path(sys.argv[1]))
