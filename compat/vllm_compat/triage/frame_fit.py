"""Score which releases a traceback could have come from, by its files, lines and functions."""

import ast
import functools
from collections.abc import Iterable

from vllm_compat.checks.signature.domain.outlines import FunctionNode
from vllm_compat.inputs.history import read_each
from . import sources
from .reading.frames import Frame, same_function

MAX_FRAMES = 4
MAX_RELEASES = 120
COMPREHENSIONS = (ast.ListComp, ast.DictComp, ast.SetComp, ast.GeneratorExp, ast.Lambda)
# How well one frame fits one release.
ABSENT, ELSEWHERE, IN_FUNCTION, EXACT = range(4)


def scores(project: str, versions: Iterable[str], frames: list[Frame]) -> dict[str, list[int]]:
    """Return how well the innermost frames fit each release, without files that none has."""
    chosen = list(dict.fromkeys(reversed(frames)))[:MAX_FRAMES]

    def look(version: str) -> list[int | None]:
        texts = (sources.text(project, version, frame.file) for frame in chosen)
        return [_fit(f, t) if t else None for f, t in zip(chosen, texts, strict=True)]

    found = read_each(list(versions)[-MAX_RELEASES:] if chosen else [], look)
    known = [i for i in range(len(chosen)) if any(row[i] is not None for row in found.values())]
    return {version: [row[i] or ABSENT for i in known] for version, row in found.items() if known}


def fitting(scored: dict[str, list[int]]) -> list[str]:
    """Return the best of the releases in which every frame lies in its function."""
    totals = {version: sum(row) for version, row in scored.items() if min(row) >= IN_FUNCTION}
    return [version for version, total in totals.items() if total == max(totals.values())]


@functools.lru_cache(maxsize=64)
def _fit(frame: Frame, source: str) -> int:
    lines = [" ".join(line.split()) for line in source.split("\n")]
    number = frame.line or 0
    there = lines[number - 1] if 0 < number <= len(lines) else ""
    if there and frame.code.startswith(there):
        return EXACT
    # What stands under a frame may be prose, so it counts only if the file has such a line.
    if frame.code and frame.code in lines:
        return ELSEWHERE
    if there and not there.startswith("#") and _is_in_function(frame, source):
        return IN_FUNCTION
    return ELSEWHERE if f"def {frame.function}(" in source or "<" in frame.function else ABSENT


def _is_in_function(frame: Frame, source: str) -> bool:
    node: ast.AST | None = sources.syntax(source)
    around: list[ast.AST] = []
    while node is not None:
        around.append(node)
        inner = (child for child in ast.iter_child_nodes(node) if _spans(child, frame.line or 0))
        node = next(inner, None)
    if frame.is_comprehension or frame.function == "<lambda>":
        return any(isinstance(node, COMPREHENSIONS) for node in around)
    names = [node.name for node in around if isinstance(node, FunctionNode | ast.ClassDef)]
    is_statement = len(around) > 1 and not isinstance(around[-1], FunctionNode | ast.ClassDef)
    return is_statement and same_function(["<module>", *names][-1], frame.function)


def _spans(node: ast.AST, line: int) -> bool:
    return bool(getattr(node, "lineno", line + 1) <= line <= (getattr(node, "end_lineno", 0) or 0))
