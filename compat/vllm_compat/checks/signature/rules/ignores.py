"""`# vllm-compat: ignore[name] reason`"""

import re

from ..domain.faults import Break
from ..source.project import Project

IGNORE = re.compile(r"#\s*vllm-compat:\s*ignore\b(?:\[([^\]]*)\])?[\s:,-]*(.*)")


def reason_to_ignore(project: Project, fault: Break) -> str | None:
    """Return the reason that an ignore comment gives: "" if it gives none, and None without a comment."""
    lines, (first, last) = project.lines(fault.file), fault.lines
    candidates = lines[first - 1 : last]
    if first > 1 and lines[first - 2].lstrip().startswith("#"):
        candidates.append(lines[first - 2])
    if fault.written_at:
        path, line = fault.written_at
        candidates += project.lines(path)[line - 1 : line] if path in project.tree.names else []
    reasons = [
        found[2].strip()
        for found in map(IGNORE.search, candidates)
        if found and (found[1] is None or fault.name in re.split(r"[\s,]+", found[1]))
    ]
    return max(reasons, key=len, default=None)
