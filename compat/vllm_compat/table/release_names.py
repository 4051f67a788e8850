"""Read from a release's source which architectures, flags, variables and parsers it has."""

import re
from collections.abc import Iterator

from vllm_compat.inputs import architectures, parsers, server_options
from vllm_compat.inputs.trees import SourceTree, release_tree
from .records import ARCHITECTURE, FLAG, REASONING_PARSER, TOOL_PARSER, VARIABLE

READ_DIRECTLY = re.compile(rb"""(?:environ\.get\(|getenv\()\s*['"](VLLM_\w+)['"]""")
# By content key. Most files are the same in many releases.
_variables_by_file: dict[str, set[str]] = {}


def read(version: str) -> dict[str, set[str]]:
    """Return the release's names by kind, from the readers that the checks use.

    The table also has the variables that are read outside `envs.py`, which takes the whole source.
    """
    tree = release_tree(version)
    return {
        ARCHITECTURE: architectures.registered(tree),
        FLAG: set(server_options.flags_in(tree)),
        VARIABLE: server_options.variables_in(tree).union(*_read_directly(tree)),
        TOOL_PARSER: set(parsers.names_in("tool", version)),
        REASONING_PARSER: set(parsers.names_in("reasoning", version)),
    }


def _read_directly(tree: SourceTree) -> Iterator[set[str]]:
    for path in (path for path in tree.names if path.endswith(".py")):
        if (key := tree.content_key(path)) not in _variables_by_file:
            _variables_by_file[key] = set(map(bytes.decode, READ_DIRECTLY.findall(tree.read(path))))
        yield _variables_by_file[key]
