"""A call to a library function that we model."""

import ast
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from ..domain.definitions import Scope
from ..domain.parameters import Arguments
from ..domain.values import Value, mapped, vague_from
from ..semantics.run import Run


@dataclass
class Call:
    run: Run
    arguments: Arguments
    node: ast.Call
    scope: Scope

    def __getitem__(self, index: int) -> Value:
        return self.arguments.get(index)

    def each(self, operation: Callable[[Value], Value]) -> Value:
        return mapped(self[0], operation)

    @property
    def rest(self) -> Arguments:
        return dataclasses.replace(self.arguments, positional=self.arguments.positional[1:])

    @property
    def vague(self) -> Value:
        return vague_from(*self.arguments.values())
