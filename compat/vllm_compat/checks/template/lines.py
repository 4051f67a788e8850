"""Find the template line that prints a piece of the prompt."""

import re
from collections.abc import Callable

from vllm_compat.core.crash import Crash

CODE = r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^"'])*?"""
# Comments and statements are matched only so that braces inside them are passed over.
TAG = re.compile(rf"\{{#.*?#\}}|\{{%{CODE}%\}}|(?P<prints>\{{\{{-?){CODE}\}}\}}", re.DOTALL)
LABEL = re.compile(r"zl(\d+)lz")


def line_that_prints(text: str, template: str, render: Callable[[str], str]) -> int | None:
    """Find the line that prints `text`, by rendering with each `{{ }}` preceded by its number."""

    def labelled(tag: re.Match[str]) -> str:
        line = template.count("\n", 0, tag.start()) + 1
        return f"{tag['prints']} 'zl{line}lz' }}}}{tag[0]}" if tag["prints"] else tag[0]

    try:
        before, found, _ = render(TAG.sub(labelled, template)).partition(text)
    except Crash:
        return None
    labels = LABEL.findall(before)
    return int(labels[-1]) if found and labels else None
