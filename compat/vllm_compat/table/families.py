"""Guess from a model's name which known models it is most like. `page/finding.js` does the same."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import tomli

from .records import Table

# Each is replaced in turn in the lower-case name. The site gets them too, so they suit JavaScript.
REWRITES = (
    (r"(?<=\d)[_p](?=\d(?![\db]))", "."),  # InternVL2_5, Step3p5
    (r"_", "-"),
    (r"\b(?:\d+x[\d.]+b|a[\d.]+[bm]|\d+e)\b", "moe"),  # Sizes that only experts have
    (r"\b(?:(?:nv|mx)?[bf][fp]\d+|int\d|w\d+a\d+|\d+-?bit|q\d|\d+k|\d{3,}|v0[\d.]*)\b(?!\.)", "-"),
    (r"\bv(?=\d)", ""),
)
SIZE = r"(?<![\d.])e?[\d.]*\d[bmt](?![a-z])"
PART = r"[a-z]+|\d+(?:\.\d+)?"
# These tell how a model was tuned or stored, or nothing at all.
IDLE = re.findall(
    r"\w+",
    """instruct instruction chat it base hf pt sft dpo preview exp awq gptq gguf bnb quantized
    dynamic block unsloth meta nvidia tiny random test dev model models my new final merged lora
    finetuned checkpoint""",
)
# With one of these, a model seldom has the architecture of a model without it.
TELLING = re.findall(
    r"\w+",
    """moe v vl vision multimodal omni audio asr transcribe speech ocr embed embedding embeddings
    reranker reward rm prm next linear mamba""",
)
# A family's name may end a word, as in CodeLlama. A shorter one would do so by chance.
SHORTEST_ENDING = 5
Likeness = tuple[float, ...]


@dataclass(frozen=True)
class Name:
    """A model's name, taken apart."""

    parts: list[str]  # Its words and numbers, without the idle ones and the sizes.
    sizes: list[str]

    @property
    def words(self) -> set[str]:
        return set(filter(str.isalpha, self.parts))

    def version(self, family: str) -> float:
        """Return the first number after that word."""
        later = self.parts[self.parts.index(family) :]
        return next((float(part) for part in later if not part.isalpha()), 1.0)


def bare_name(model: str) -> str:
    """Return a name or a hub id in lower case, without its owner."""
    return model.lower().rpartition("/")[2]


def taken_apart(model: str, families: Collection[str] = ()) -> Name:
    """Return the parts of a name or a hub id. A word that ends in one of `families` counts as it."""
    text = bare_name(model)
    for pattern, replacement in REWRITES:
        text = re.sub(pattern, replacement, text)
    parts = [part for part in re.findall(PART, re.sub(SIZE, " ", text)) if part not in IDLE]
    endings = [family for family in families if len(family) >= SHORTEST_ENDING]
    parts = [max(filter(part.endswith, endings), key=len, default=part) for part in parts]
    return Name(parts, re.findall(SIZE, text))


def likeness(asked: Name, known: Name) -> Likeness | None:
    """Return how alike the names are, the weightiest measure first, or None for another family."""
    family = "".join(known.parts[:1])
    if family in TELLING or family not in (asked.words if family[1:] else asked.parts[:1]):
        return None
    # A name without a size stands for the dense models and those with experts alike.
    others = known.words - asked.words - (set() if asked.sizes else {"moe"})
    ours, theirs = asked.version(family), known.version(family)
    return (
        int(ours) == int(theirs),
        -len((others | asked.words - known.words).intersection(TELLING)),
        len(asked.words & known.words - {"moe"}) - len(others),
        theirs <= ours,
        -abs(ours - theirs),
        len({*asked.sizes} & {*known.sizes}),
    )


def most_like(model: str, known: Collection[str]) -> list[str]:
    """Return the known models whose names are the most like this one, if any is of its family."""
    names = {one: taken_apart(one) for one in known}
    asked = taken_apart(model, {part for name in names.values() for part in name.parts[:1]})
    scores = {one: score for one, name in names.items() if (score := likeness(asked, name))}
    best = max(scores.values(), default=None)
    return [one for one, score in scores.items() if score == best]


def closest_recipe(model: str, recipes: Collection[str]) -> list[str]:
    """Return the model's own recipe, or one of a model that differs only in size and tuning, or none.

    Parsers change between versions and variants where the architecture does not.
    """
    name = bare_name(model)
    parts = taken_apart(name).parts
    alike = [one for one in recipes if parts and taken_apart(one).parts == parts]
    return sorted(alike, key=lambda one: (not one.lower().endswith(f"/{name}"), len(one)))[:1]


def examples(table: Table) -> dict[str, tuple[str, ...]]:
    """Return the architectures of each name to guess from: vLLM's examples, and `families.toml`."""
    further = tomli.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    return {
        **{name: (of,) for of, names in further.items() for name in names.split()},
        **{name: one.architectures for name, one in table.models.items() if one.architectures},
    }
