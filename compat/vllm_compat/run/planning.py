"""Enumerate the cells of a matrix."""

import dataclasses
import heapq
from collections.abc import Iterator, Sequence
from typing import Any

from vllm_compat.checks.base import Check
from vllm_compat.checks.registry import CHECKS
from vllm_compat.core.errors import UsageError
from vllm_compat.core.settings import Settings
from vllm_compat.matrix import size
from vllm_compat.matrix.axes import Axes
from vllm_compat.matrix.cells import Cell
from vllm_compat.matrix.groups import AXES, DEFAULTS, Group
from vllm_compat.matrix.rules import apply_rules, named_values
from vllm_compat.matrix.setups import Setup
from vllm_compat.matrix.tables import Origin, Table, read_matrix

GROUP_KEYS = (*AXES, *DEFAULTS, "exclude", "expect")


def plan(matrices: Sequence[str | Table], flags: dict[str, Any], settings: Settings) -> list[Cell]:
    """The cells of these files or tables, or of the flags alone. A flag replaces the files' own axis."""
    if settings.require_gpu and settings.device == "cpu":
        raise UsageError("A GPU cannot be required of a run on the device 'cpu'.")
    given = Table({key: value for key, value in flags.items() if value}, Origin())
    codes = {name: [code.name for code in check.codes] for name, check in CHECKS.items()}
    cells: dict[str, Cell] = {}
    tables = [one if isinstance(one, Table) else read_matrix(one) for one in matrices]
    for matrix in tables or [Table({}, Origin())]:
        groups = matrix.allow_only((*GROUP_KEYS, "group")).tables("group", GROUP_KEYS)
        named = named_values([matrix, *groups, given])
        for own in [[matrix, group] for group in groups] or [[matrix]]:
            layered = Group((*own, given), settings, tuple(CHECKS))
            size.check_group(layered)
            for cell in apply_rules(_cells_of(layered), own, named, codes):
                _keep(cells, cell)
    if not cells:
        raise UsageError("There is nothing to test: no chosen check applies to what was named.")
    return list(cells.values())


def _cells_of(group: Group) -> Iterator[Cell]:
    if not (names := group.checks()):
        return
    if not (found := group.deployments()):
        yield from _cells_on(Axes(group), names)
    for deployment in found:
        setup = Setup(group, deployment, is_alone=len(found) == 1)
        for cell in _cells_on(setup.axes, [name for name in names if name not in setup.obstacles]):
            yield dataclasses.replace(cell, deployment=deployment)
        for cell in setup.untested(names):
            yield dataclasses.replace(cell, needs=CHECKS[cell.check].needs)


def _cells_on(axes: Axes, names: list[str]) -> Iterator[Cell]:
    def of_check(check: Check) -> Iterator[Cell]:
        for cell in check.cells(axes):
            yield (
                cell if cell.needs is check.needs else dataclasses.replace(cell, needs=check.needs)
            )

    # Merged as they come, so that a matrix past the limit is refused early.
    return iter(heapq.merge(*(of_check(CHECKS[name]) for name in names), key=axes.order))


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
