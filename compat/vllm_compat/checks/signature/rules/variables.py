"""The `VLLM_*` variables that a client sets, and that a release no longer reads."""

import ast
import functools
import re

from vllm_compat.core import cache
from vllm_compat.core.files import digest
from vllm_compat.inputs import server_options
from ..domain import outlines
from ..domain.faults import Break
from ..source.release import Release

CODE = "variable"
NAME = re.compile(r"VLLM_\w+")
SETTERS = ("setdefault", "putenv", "setenv")


@functools.lru_cache(maxsize=2**14)
def set_by(statement: ast.stmt) -> list[tuple[str, ast.AST]]:
    """Return the variables that it sets in `os.environ`, or in any dict, as for Ray or `subprocess`."""
    found: list[tuple[str, ast.AST]] = []
    for node in outlines.head_nodes(statement):
        keys: list[ast.AST | None] = []
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            keys = [node.slice]
        elif isinstance(node, ast.Dict):
            # A dict of functions declares variables, as vLLM's own list does.
            pairs = zip(node.keys, node.values, strict=True)
            keys = [key for key, value in pairs if type(value) is not ast.Lambda]
        elif isinstance(node, ast.Call):
            keys = [*node.args[:1]] * (outlines.last_name(node) in SETTERS)
            keys += node.keywords * (outlines.last_name(node) in ("update", "dict"))
        for key in filter(None, keys):
            name = key.arg if isinstance(key, ast.keyword) else getattr(key, "value", None)
            if isinstance(name, str) and NAME.fullmatch(name):
                found.append((name, key))
    return found


def setting(name: str) -> Break:
    """Return the record that a variable is set. `unread` says on which releases that matters."""
    return Break(CODE, name, "", "", "", {"kind": CODE})


def unread(name: str, release: Release) -> str | None:
    """Return a sentence if an earlier release read the variable and this one does not.

    Raises `HarnessError` if the earlier releases cannot be fetched.
    """
    tree, file = release.tree, server_options.VARIABLE_FILE
    if file not in tree.names:
        return None
    # Looking back takes the listings of other releases, and the answer never changes.
    key = f"variable-{digest(name, release.version, tree.content_key(file))}"
    if (last := cache.load("sources", key)) is None:
        is_read = name in server_options.variables_in(tree)
        last = "" if is_read else server_options.last_before(release.version, name) or ""
        cache.store("sources", key, last)
    return server_options.no_longer_read(name, last) if last else None
