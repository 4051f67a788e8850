"""A choice of parsers, and the flags that make it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Parsers:
    tool: str | None = None
    reasoning: str | None = None

    def flags(self, needs_switch: bool) -> list[str]:
        words = ["--enable-auto-tool-choice", "--tool-call-parser", self.tool] if self.tool else []
        if self.reasoning:
            words += [*["--enable-reasoning"] * needs_switch, "--reasoning-parser", self.reasoning]
        return words

    def __str__(self) -> str:
        named = [f"the {kind} parser {name}" for kind, name in vars(self).items() if name]
        return " and ".join(named) or "no parser"
