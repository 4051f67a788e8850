"""What `arch:` needs to know of an architecture, beyond what transformers and vLLM say."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli


@dataclass(frozen=True)
class Relative:
    # The class whose default config it starts from. None keeps that of the release's own class.
    like: str | None = None
    # The keys that the architecture has besides.
    config: dict[str, Any] = field(default_factory=dict)
    # What it gives, where its name does not say: see `Model.kind`.
    kind: str | None = None
    # Whether transformers is known to save its tensors under the names that vLLM documents.
    saves_published_names: bool = False


def of(architecture: str) -> Relative:
    return by_architecture().get(architecture, Relative())


@functools.cache
def by_architecture() -> dict[str, Relative]:
    entries = tomli.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    return {name: Relative(**entry) for names, entry in entries.items() for name in names.split()}
