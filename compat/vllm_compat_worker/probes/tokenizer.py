"""A tokenizer with one token a byte, for a model that has none."""

from __future__ import annotations

import json
from pathlib import Path

import tokenizers

from .. import protocol
from ..protocol import implements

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
    """Without `with_template`, any template that the folder already has is kept."""
    path = folder / "tokenizer_config.json"
    own = json.loads(path.read_bytes()).get("chat_template") if path.exists() else None
    save_byte_tokenizer(folder)
    template = GENERATED_TEMPLATE if with_template else own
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
