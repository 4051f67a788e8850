"""Enumerate the cells of a matrix."""

from __future__ import annotations

import dataclasses
from typing import Any

from ..errors import UsageError
from ..settings import Settings
from . import size
from .cells import Cell
from .groups import AXES, DEFAULTS, Group
from .product import product
from .rules import apply_rules, named_values
from .tables import Origin, Table, read_matrix

GROUP_KEYS = (*AXES, *DEFAULTS, "exclude", "expect")


def plan(matrices: list[str], flags: dict[str, Any], settings: Settings) -> list[Cell]:
    """The cells of these files, or of the flags alone. A flag replaces the files' own axis."""
    if settings.require_gpu and settings.device == "cpu":
        raise UsageError("A GPU cannot be required of a run on the device 'cpu'.")
    given = Table({key: value for key, value in flags.items() if value}, Origin())
    cells: dict[str, Cell] = {}
    for matrix in [read_matrix(name) for name in matrices] or [Table({}, Origin())]:
        groups = matrix.allow_only((*GROUP_KEYS, "group")).tables("group", GROUP_KEYS)
        named = named_values([matrix, *groups, given])
        for own in [[matrix, group] for group in groups] or [[matrix]]:
            layered = Group((*own, given), settings)
            size.check_group(layered)
            for cell in apply_rules(product(layered), own, named):
                _keep(cells, cell)
    if not cells:
        raise UsageError("There is nothing to test: no chosen check applies to what was named.")
    return list(cells.values())


def _keep(cells: dict[str, Cell], cell: Cell) -> None:
    known = cells.get(cell.id)
    if known is not None:
        if known.fingerprint != cell.fingerprint:
            raise UsageError(
                f"Two different cells are called {cell.id!r}; give each model a 'name'."
            )
        cell = dataclasses.replace(
            cell, expected=tuple(dict.fromkeys(known.expected + cell.expected))
        )
    cells[cell.id] = cell
    size.require_at_most(len(cells), size.MAX_CELLS)
