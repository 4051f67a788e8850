"""Cut a vocabulary down. The embeddings are most of a miniature, and of its running time."""

from __future__ import annotations

import re
from typing import Any

from .keys import Config

SMALL_VOCABULARY = 512
TOKEN_KEY = re.compile(r"_token_(id|ids|index)$")


def with_small_vocabulary(config: Config, defaults: Config) -> Config:
    """Ids move to the smaller vocabulary's end, and stay apart from each other."""
    return _cut(config, defaults, {})


def _cut(config: Config, defaults: Config, moved: dict[int, int]) -> Config:
    def fitted(token: Any) -> Any:
        if isinstance(token, list):
            return [fitted(one) for one in token]
        if type(token) is not int or token < 4:
            return token
        return moved.setdefault(token, SMALL_VOCABULARY - 1 - len(moved))

    unsaid = {k: v for k, v in defaults.items() if v and (TOKEN_KEY.search(k) or k == "vocab_size")}
    small = {**unsaid, **config}
    for key, value in small.items():
        if isinstance(value, dict) and key.endswith("_config"):
            small[key] = _cut(value, defaults.get(key) or {}, moved)
        elif TOKEN_KEY.search(key):
            small[key] = fitted(value)
        elif "vocab_size" in key and type(value) is int and value > SMALL_VOCABULARY:
            small[key] = SMALL_VOCABULARY
    return small


def pads_past_its_end(config: Config) -> bool:
    """No model can be built with such a padding token, and moving it would hide that."""
    text = config.get("text_config") or config
    pad, size = text.get("pad_token_id"), text.get("vocab_size")
    return type(pad) is int and type(size) is int and pad >= size
