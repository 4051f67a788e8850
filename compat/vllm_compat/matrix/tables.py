"""Read a matrix file's tables, refusing what is unknown or ambiguous."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli

from vllm_compat.core.errors import UsageError, nearest, suggesting
from vllm_compat.core.files import MAX_NESTING, is_too_deep, missing_path, read_text
from vllm_compat.runtime.index.builds.finding import located


@dataclass(frozen=True)
class Origin:
    """The file that a value came from, or the command line."""

    path: Path | None = None
    text: str = ""

    @property
    def folder(self) -> Path:
        return self.path.parent if self.path else Path()

    def place(self, word: str) -> str:
        """Return "file:line: " for the first use of `word`, to put before a message."""
        if self.path is None:
            return ""
        found = re.search(
            rf"^[^#\n]*?(?<![\w-]){re.escape(word)}(?![\w-])", self.text, re.MULTILINE
        )
        line = f":{self.text.count(chr(10), 0, found.start()) + 1}" if found else ""
        return f"{self.path}{line}: "


@dataclass(frozen=True)
class Table:
    values: dict[str, Any]
    origin: Origin

    def refuse(self, key: str, problem: str) -> UsageError:
        return UsageError(f"{self.origin.place(key)}{problem}.")

    def allow_only(self, keys: Collection[str]) -> Table:
        """Refuse any key but these, which are taken in any letter case."""
        for key in [key for key in self.values if key != key.lower() and key.lower() in keys]:
            if key.lower() in self.values:
                raise self.refuse(key, f"{key!r} and {key.lower()!r} are the same key")
            self.values[key.lower()] = self.values.pop(key)
        for key in self.values:
            if key not in keys:
                problem = f"{self.origin.place(key)}Unknown key {key!r}"
                if nearest(key, keys):
                    raise suggesting(problem, key, keys)
                raise UsageError(f"{problem}; use one of {', '.join(keys)}.")
        return self

    def items(self, key: str) -> list[Any]:
        """Return the key's value as a list. One value serves wherever a list does."""
        value = self.values.get(key, [])
        return value if isinstance(value, list) else [value]

    def texts(self, key: str) -> list[str]:
        for item in self.items(key):
            if isinstance(item, float):
                raise self.refuse(
                    key, f"{key!r} needs quotes, or TOML reads 0.10 as the number 0.1"
                )
            if not isinstance(item, str) or not item.strip() or "\0" in item:
                raise self.refuse(key, f"{key!r} must be text, not {item!r}")
        return [item.strip() for item in self.items(key)]

    def versions(self, key: str) -> list[str]:
        """The texts, with the path of a wheel or a source folder taken from this table's file."""
        return [located(text, self.origin.folder) for text in self.texts(key)]

    def text(self, key: str) -> str | None:
        texts = self.texts(key)
        if len(texts) > 1:
            raise self.refuse(key, f"{key!r} takes one value, not a list")
        return texts[0] if texts else None

    def mapping(self, key: str) -> dict[str, Any]:
        value = self.values.get(key, {})
        if is_too_deep(value):
            raise self.refuse(key, f"{key!r} is nested more than {MAX_NESTING} levels deep")
        try:
            return dict(json.loads(json.dumps({**value}, allow_nan=False)))
        except (TypeError, ValueError):
            raise self.refuse(
                key, f"{key!r} must be a table of values that JSON can hold"
            ) from None

    def mappings(self, key: str) -> list[dict[str, Any]]:
        return [Table({key: item}, self.origin).mapping(key) for item in self.items(key)]

    def tables(self, key: str, keys: Collection[str]) -> list[Table]:
        if not all(isinstance(item, dict) for item in self.items(key)):
            raise self.refuse(key, f"{key!r} must be written as [[{key}]] tables")
        return [Table(item, self.origin).allow_only(keys) for item in self.items(key)]


def shipped_matrices() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel has them inside the package; a checkout has them at its root.
    folder = (
        package / "matrices" if (package / "matrices").is_dir() else package.parents[1] / "matrices"
    )
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def read_matrix(name: str) -> Table:
    """Read a matrix from a path, or by the name of one that ships with us."""
    path = Path(os.path.expanduser(name))
    if not os.path.isfile(path):
        shipped = shipped_matrices()
        if name in shipped:
            path = shipped[name]
        elif not path.suffix and nearest(name, shipped):
            raise suggesting(f"The matrix {name!r} does not exist", name, shipped)
        elif not os.path.exists(path):
            raise missing_path("matrix", path)
    text = read_text(path, "matrix")
    try:
        return Table(tomli.loads(text), Origin(path, text))
    except tomli.TOMLDecodeError as error:
        if re.match(r"\.\d", text[error.pos :]):
            raise UsageError(f"{path}:{error.lineno}: a version needs quotes around it.") from None
        raise UsageError(
            f"{path}:{error.lineno}:{error.colno}: not valid TOML ({error.msg})."
        ) from None
    except (RecursionError, ValueError):
        raise UsageError(
            f"{path}: the TOML is nested too deeply or a number is too long."
        ) from None
