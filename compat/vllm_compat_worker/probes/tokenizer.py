"""Tokenizers for a model or a template that has none."""

from __future__ import annotations

import json
from pathlib import Path

import tokenizers

from .. import protocol
from ..protocol import WORD, TokenizerDesign, implements

GENERATED_TEMPLATE = """\
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for m in messages %}{{ m.role }}:{% for tool in m.tools or [] %}{{ tool | tojson }}{% endfor %}{{ "" }}
{% if m.content is string %}{{ m.content }}
{% else %}{% for part in m.content or [] %}{{ part.text }}{% endfor %}{% endif %}
{% for call in m.tool_calls or [] %}{% set given = call.function.arguments %}
{{ call.function.name }}{{ given if given is string else given | tojson }}
{% endfor %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"""


@implements(protocol.generate_tokenizer)
def generate_tokenizer(folder: Path, with_template: bool) -> None:
    """Write a tokenizer of bytes. Without `with_template`, the folder's template is kept."""
    path = folder / "tokenizer_config.json"
    kept = json.loads(path.read_bytes()).get("chat_template") if path.exists() else None
    save_byte_tokenizer(folder)
    template = GENERATED_TEMPLATE if with_template else kept
    path.write_text(json.dumps({**json.loads(path.read_bytes()), "chat_template": template}))


def save_byte_tokenizer(folder: Path) -> None:
    words = ["<|end|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({w: i for i, w in enumerate(words)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    special = dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), words[0])
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **special}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@implements(protocol.generate_marked_model)
def generate_marked_model(folder: Path, design: TokenizerDesign) -> None:
    """Write all that a server without weights needs. Unknown words fall apart into bytes."""
    folder.mkdir(exist_ok=True)
    save_byte_tokenizer(folder)
    steps = tokenizers.pre_tokenizers
    split = steps.Split(tokenizers.Regex(WORD), "isolated")
    splitter = steps.Sequence([split, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    vocabulary = tokenizer.get_vocab()
    for word, _ in (piece for text in design["words"] for piece in splitter.pre_tokenize_str(text)):
        vocabulary.setdefault(word, len(vocabulary))
    tokenizer.model = tokenizers.models.BPE(vocabulary, [], ignore_merges=True)
    tokenizer.pre_tokenizer = splitter
    special = ["<|end|>", *design["stops"], *design["special"]]
    tokenizer.add_special_tokens(special)
    ordinary = [marker for marker in design["markers"] if marker not in special]
    tokenizer.add_tokens([tokenizers.AddedToken(marker, normalized=False) for marker in ordinary])
    tokenizer.save(str(folder / "tokenizer.json"))
    ends = {"bos_token_id": 0, "eos_token_id": [0, *map(tokenizer.token_to_id, design["stops"])]}
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **ends}
    config["vocab_size"] = tokenizer.get_vocab_size()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps(ends))
