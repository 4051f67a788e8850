"""Write configs with the real tokenizers of mistral-common and llama-models, as people publish them.

Usage: real_tokenizers.py OUT LLAMA_FILES, with the tokenizer.model files of llama-models beneath the second.
"""

import json
import shutil
import sys
from pathlib import Path

import mistral_common
import tiktoken.load
import tokenizers
import transformers
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.integrations.mistral import convert_tekken_tokenizer

out, llamas = map(Path, sys.argv[1:])
mistrals = Path(mistral_common.__file__).parent / "data"
ENDS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def finish(folder, size, model_type="mistral"):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 512}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=size, **sizes, **heads)
    config.architectures, config.sliding_window = [f"{model_type.title()}ForCausalLM"], None
    config.save_pretrained(folder)


for name, file, size in (
    ("v1", "tokenizer.model.v1", 32000),
    ("v3", "mistral_instruct_tokenizer_240323.model.v3", 32768),
):
    (alone := out / f"sentencepiece-{name}").mkdir(parents=True)
    shutil.copyfile(mistrals / file, alone / "tokenizer.model")
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, **ENDS}
    (alone / "tokenizer_config.json").write_text(json.dumps({**settings, "legacy": name == "v1"}))
    finish(alone, size)
    converted = out / f"converted-{name}"
    transformers.AutoTokenizer.from_pretrained(alone).save_pretrained(converted)
    finish(converted, size)

tekken = convert_tekken_tokenizer(str(mistrals / "tekken_240911.json"))
tekken.save_pretrained(out / "converted-tekken")
finish(out / "converted-tekken", 131072)
shutil.copytree(out / "converted-tekken", out / "both-tekken")
shutil.copyfile(mistrals / "tekken_240911.json", out / "both-tekken/tekken.json")

# It would want another package to open a local file, and would keep a copy.
tiktoken.load.read_file_cached = lambda path, *hashes: Path(path).read_bytes()
for file in sorted(llamas.glob("*/tokenizer.model")):
    made = TikTokenConverter(str(file), additional_special_tokens=[]).converted()
    first, last = "<|begin_of_text|>", "<|eot_id|>"
    made.add_special_tokens([first, last, *(f"<|reserved_{n}|>" for n in range(254))])
    made.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{first} $A", special_tokens=[(first, made.token_to_id(first))]
    )
    whole = transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, bos_token=first, eos_token=last
    )
    whole.save_pretrained(out / file.parent.name)
    finish(out / file.parent.name, len(whole), "llama")
