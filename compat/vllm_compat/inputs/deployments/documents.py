"""YAML whose values know their place."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import yaml

from .words import UNKNOWN, Word

MERGE = "<<"


@dataclass(frozen=True)
class Node:
    """A YAML value and its file. A missing or null value is a node without anything in it."""

    node: yaml.Node | None
    file: Word

    def __bool__(self) -> bool:
        return self.node is not None and not self.node.tag.endswith(":null")

    def __getitem__(self, key: str) -> Node:
        found = (value for name, value in reversed(self.pairs()) if name.text == key)
        return next(found, Node(None, self.file))

    @property
    def raw(self) -> Word:
        assert self.node is not None
        return self.file.part(self.node.start_mark.index, self.node.end_mark.index)

    @property
    def word(self) -> Word | None:
        if not (self and isinstance(self.node, yaml.ScalarNode)):
            return None
        raw = self.raw
        # A block's header and an anchor are no part of the value.
        body = raw.without(
            r"\A(&\S+\s+)?([|>].*)?" if self.node.style or raw.text[:1] == "&" else "(?!)"
        )
        return body.decoded(self.node.value)

    @property
    def text(self) -> str:
        return self.node.value if self and isinstance(self.node, yaml.ScalarNode) else ""

    def items(self) -> list[Node]:
        is_list = isinstance(self.node, yaml.SequenceNode)
        return [Node(item, self.file) for item in self.node.value] if self.node and is_list else []

    def words(self) -> list[Word]:
        """Return a list's scalars, or the one scalar that stands in its place."""
        return [word for item in self.items() or [self] if (word := item.word)]

    def pairs(self, seen: set[int] | None = None) -> list[tuple[Word, Node]]:
        """Return a mapping's keys and values. Merged ones come first, so that written ones win."""
        seen = set() if seen is None else seen
        if not isinstance(self.node, yaml.MappingNode) or id(self.node) in seen:
            return []
        seen.add(id(self.node))
        written = [
            (Node(key, self.file).word, Node(value, self.file)) for key, value in self.node.value
        ]
        merged = (n for key, v in written if key and key.text == MERGE for n in v.items() or [v])
        pairs = [pair for node in merged for pair in node.pairs(seen)]
        return pairs + [(key, value) for key, value in written if key and key.text != MERGE]

    def walk(self) -> Iterator[Node]:
        """Yield each node once, however many aliases it has."""
        seen, waiting = set[int](), [self]
        while waiting:
            if id((current := waiting.pop()).node) not in seen:
                seen.add(id(current.node))
                yield current
                waiting += reversed(current.items() or [value for _, value in current.pairs()])


def documents_in(file: Word) -> list[Node]:
    try:
        return [Node(node, file) for node in yaml.compose_all(file.text, yaml.SafeLoader)]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        # The library's own message quotes the line, which may hold a secret.
        problem = getattr(error, "problem", None) or "a control character"
        hint = "; render a Helm chart with `helm template` first" if "{{" in file.text else ""
        at = min(mark.index if mark else 0, len(file.text) - 1)
        raise file.part(at).refuse(f"not valid YAML ({UNKNOWN.sub('', problem)}){hint}") from None
