"""The sentences of a reply's cause, fix and questions, from the catalogue of each language."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import tomli

CATALOGUES = {
    path.stem: tomli.loads(path.read_text("utf-8"))
    for path in Path(__file__).with_name("catalogue").glob("*.toml")
}


@dataclass(frozen=True)
class Text:
    """The same words in each language. `+` puts one sentence after another."""

    en: str = ""
    zh: str = ""

    def __bool__(self) -> bool:
        return bool(self.en)

    def __add__(self, other: Text) -> Text:
        return Text(f"{self.en} {other.en}".strip(), self.zh + other.zh)


def sentence(id: str, /, **arguments: object) -> Text:
    """Return the catalogues' entry with its placeholders filled in. An argument may be a `Text`."""

    def filled(language: str) -> str:
        translated = {k: getattr(v, language) for k, v in arguments.items() if isinstance(v, Text)}
        return str(CATALOGUES[language][id]).format_map(arguments | translated)

    return Text(*map(filled, ("en", "zh")))


def listed(names: Iterable[str]) -> Text:
    names, separator = list(names), sentence("list-separator")
    return Text(separator.en.join(names), separator.zh.join(names))


def title(project: str) -> str:
    return "vLLM" if project == "vllm" else project


def release_ranges(project: str, ranges: str) -> Text:
    """Return the project's name with what `as_ranges` wrote, as in "vLLM 0.5.3 to 0.8.5"."""
    english, separator = f"{title(project)} {ranges}", sentence("range-separator")
    return Text(english, english.replace(separator.en, separator.zh))
