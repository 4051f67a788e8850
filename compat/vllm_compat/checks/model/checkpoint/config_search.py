"""Find the one config key under which a checkpoint's tensors are the expected ones."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vllm_compat.inputs.models import label_names
from vllm_compat.inputs.weights import Shapes
from .full_size import Expected, FullSize

MAX_TRIES = 16
# A size of the tensors, and the size that the config calls for in its place.
SizePair = tuple[int, int]


@dataclass(frozen=True)
class KeyChange:
    scope: str | None  # A table within the config.
    key: str
    old: Any
    new: Any
    # With whatever must change along with it.
    changes: dict[str, Any]

    @property
    def name(self) -> str:
        return f"{self.scope}.{self.key}" if self.scope else self.key


def misfits(real: Shapes, expected: Expected) -> set[str]:
    """Return the names of tensors that are missing, unexpected or of another shape."""
    wanted = {**{n: expected.shapes[kept] for n, kept in expected.tied.items()}, **expected.shapes}
    return {n for n in real if real[n] != wanted.get(n)} | (expected.shapes.keys() - real.keys())


def find_key(
    full: FullSize, real: Shapes, wrong: set[str], candidates: Iterator[KeyChange]
) -> KeyChange | None:
    """Return the first config change that makes all of `wrong` fit, and breaks no other tensor."""
    assert full.expected is not None
    others = misfits(real, full.expected) - wrong
    with full.expecting() as expect:
        for candidate in itertools.islice(candidates, MAX_TRIES):
            expected = expect(candidate.changes)
            if expected and misfits(real, expected) <= others:
                return candidate
    return None


def sizes_to_try(full: FullSize, gaps: list[SizePair]) -> Iterator[KeyChange]:
    """Yield keys that equal an expected size, then those that are a factor or a part of it."""
    keys = [entry for entry in _entries(full) if type(entry[2]) is int and entry[2] > 0]
    keys = [entry for entry in keys if not re.search(r"_(id|index)$", entry[1])]
    if labels := len(full.files.settings.get("id2label") or ()):
        for real in {real for real, wanted in gaps if wanted == labels}:
            yield KeyChange(None, "num_labels", labels, real, label_names(real))
    for is_equal in (True, False):
        for (real, wanted), (scope, key, value) in itertools.product(gaps, keys):
            is_factor = wanted % value == 0 and value * real % wanted == 0
            if is_factor and (value == wanted) == is_equal:
                yield _change(full, scope, key, value, value * real // wanted)


def switches_to_try(full: FullSize, words: set[str]) -> Iterator[KeyChange]:
    """Yield each switch turned over, first those that share a word with the tensors' names."""
    keys = [entry for entry in _entries(full) if type(entry[2]) is bool]
    for scope, key, value in sorted(keys, key=lambda e: words.isdisjoint(e[1].split("_"))):
        yield _change(full, scope, key, value, not value)


def _entries(full: FullSize) -> Iterator[tuple[str | None, str, Any]]:
    """Yield the table, key and value of the file's own settings, and then of transformers' defaults."""
    files = full.files
    config = {
        **files.config,
        **{k: v for k, v in files.settings.items() if k not in files.config},
    }
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith("_config"):
            yield from ((key, *entry) for entry in value.items())
        else:
            yield None, key, value


def _change(full: FullSize, scope: str | None, key: str, old: Any, new: Any) -> KeyChange:
    changes = {key: new}
    # Lists with an entry for each layer go on as they were.
    if "layer" in key and type(old) is int:
        table = full.files.config.get(scope, {}) if scope else full.files.config
        for name, value in table.items():
            if isinstance(value, list) and len(value) == old and "layer" in name:
                changes[name] = list(itertools.islice(itertools.cycle(value), new))
    return KeyChange(scope, key, old, new, {scope: changes} if scope else changes)
