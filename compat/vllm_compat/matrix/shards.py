"""Divide a matrix among machines. Every machine finds the same division by itself."""

import re

from vllm_compat.core.errors import UsageError
from vllm_compat.core.files import digest
from vllm_compat.core.results import Shard
from .cells import Cell

MAX_SHARDS = 1000


def group_of(cell: Cell) -> str:
    """Name the cell's group. The cells of one group need the same release installed."""
    return "source" if cell.reads_source else f"vllm {cell.environment.vllm}"


def take(cells: list[Cell], spec: str | None) -> tuple[list[Cell], Shard | None]:
    """Return the cells of the shard that `spec` names, such as "2/3", and its record."""
    if spec is None:
        return cells, None
    named = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", spec)
    index, count = map(int, named.groups()) if named else (0, 0)
    if not 1 <= index <= count <= MAX_SHARDS:
        raise UsageError(
            f"The shard {spec!r} must be like 2/3, from 1/N to N/N, with N up to {MAX_SHARDS}."
        )
    taken = {cell.id for cell in divide(cells, count)[index - 1]}
    places = {cell.id: place for place, cell in enumerate(cells) if cell.id in taken}
    plan = digest(sorted(cell.id for cell in cells))
    return [cell for cell in cells if cell.id in taken], Shard(plan, index, count, places)


def listing(cells: list[Cell]) -> list[dict[str, str]]:
    """Return one shard for each group, in the form that a CI job matrix takes."""
    shards = divide(cells)
    return [
        {"shard": f"{n}/{len(shards)}", "name": group_of(part[0])}
        for n, part in enumerate(shards, 1)
    ]


def divide(cells: list[Cell], count: int | None = None) -> list[list[Cell]]:
    """Return `count` lists of cells, or one for each group.

    A group is split only to keep a shard from being idle.
    """
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(group_of(cell), []).append(cell)
    units = list(groups.values())
    count = count or len(units)
    while 0 < len(units) < count:
        largest = max(units, key=lambda unit: len(_subjects(unit)))
        subjects = _subjects(largest)
        if len(subjects) < 2:
            break
        first = set(subjects[: len(subjects) // 2])
        units.remove(largest)
        units += [[c for c in largest if (_subject(c) in first) == side] for side in (True, False)]
    shards: list[list[Cell]] = [[] for _ in range(count)]
    for unit in sorted(units, key=len, reverse=True):
        min(shards, key=len).extend(unit)
    return shards


def _subject(cell: Cell) -> str:
    """Return the name under which cells stay together, since a model's cells share an engine."""
    return cell.model.name if cell.model else cell.row


def _subjects(cells: list[Cell]) -> list[str]:
    return list(dict.fromkeys(map(_subject, cells)))
