"""A choice of parsers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Parsers:
    tool: str | None = None
    reasoning: str | None = None

    def __str__(self) -> str:
        named = [f"the {kind} parser {name}" for kind, name in vars(self).items() if name]
        return " and ".join(named) or "no parser"
