"""A server's command line and its config file as a list of options."""

from __future__ import annotations

import dataclasses
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from vllm_compat.core.secrets import scrub_stranger
from vllm_compat.inputs.server_options import as_flag, as_name
from .documents import Node, documents_in
from .words import UNKNOWN, Word

FLAG = re.compile(r"--?[A-Za-z]|--\S")
SECRET_FLAG = re.compile(r"(?i)(?:^|[-.])(?:token|api-keys?|password|secret|access-key)$")
MAX_CONFIG_VALUES = 1000


@dataclass(frozen=True)
class Option:
    """A flag with its values, or a word that has no flag."""

    flag: str  # As it was typed. Empty for a word without one.
    values: tuple[str, ...]
    words: tuple[Word, ...] = ()
    is_joined: bool = False  # Whether it was typed with `=`.
    # From a config file, the value as JSON. The release turns that into words in its own way.
    setting: str | None = None

    @property
    def name(self) -> str:
        """The flag in its usual spelling, without the keys of a dotted one."""
        flag = self.flag.partition(".")[0]
        return as_flag(flag) if flag.startswith("--") else flag

    @property
    def value(self) -> str | None:
        return self.values[0] if self.values and self.is_known else None

    @property
    def is_known(self) -> bool:
        return not any(map(UNKNOWN.search, (self.flag, *self.values)))

    @property
    def is_secret(self) -> bool:
        return bool(SECRET_FLAG.search(self.flag.replace("_", "-")))

    @property
    def typed(self) -> list[str]:
        if self.is_joined and self.values:
            return [f"{self.flag}={self.values[0]}", *self.values[1:]]
        return [self.flag] * bool(self.flag) + list(self.values)

    def with_values(self, *values: str) -> Option:
        setting = self.setting and json.dumps(values[0] if len(values) == 1 else values)
        return dataclasses.replace(self, values=values, setting=setting)


def options_of(words: list[Word]) -> list[Option]:
    """Group words into options. A flag gets all values that follow, since only vLLM knows how many."""
    options: list[Option] = []
    for word in words:
        if FLAG.match(word.text):
            flag, equals, value = word.text.partition("=")
            options.append(Option(flag, (value,) * bool(equals), (word,), bool(equals)))
        elif options and (last := options[-1]).flag and not last.is_joined:
            options[-1] = Option(last.flag, (*last.values, word.text), (*last.words, word))
        else:
            options.append(Option("", (word.text,), (word,)))
    return options


def settings_in(file: Word) -> Iterator[Option]:
    """Yield the options of a config file for `vllm serve`."""
    documents = documents_in(file)
    if len(documents) != 1 or not documents[0].pairs():
        raise file.refuse("a config file must be one mapping of options to values")
    for key, node in documents[0].pairs():
        value = _value_of(node)
        values = value if isinstance(value, list) else [] if isinstance(value, bool) else [value]
        texts = tuple(v if isinstance(v, str) else json.dumps(v) for v in values)
        yield Option(f"--{key.text}", texts, (key, node.raw), setting=json.dumps(value))


def _value_of(node: Node) -> Any:
    try:
        value = yaml.constructor.SafeConstructor().construct_document(node.node)
        # Aliases can make a value endless.
        chunks = json.JSONEncoder(default=str).iterencode(value)
        return json.loads("".join(itertools.islice(chunks, MAX_CONFIG_VALUES)))
    except (yaml.YAMLError, ValueError, TypeError):
        raise node.raw.refuse("this value is no plain data, or is too large") from None


def without_secrets(option: Option, secrets: set[str]) -> Option:
    """Return the option with its secret values made unknown, and add those to `secrets`."""

    def hidden(value: str) -> str:
        if UNKNOWN.fullmatch(value) or not (option.is_secret or scrub_stranger(value) != value):
            return value
        secrets.add(value)
        return option.words[0].unknown(f"${as_name(option.name or 'model').upper()}").text

    values = tuple(map(hidden, option.values))
    return option if values == option.values else option.with_values(*values)
