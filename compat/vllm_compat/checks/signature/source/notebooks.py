"""Read a Jupyter notebook as one Python module, whose lines are those of the notebook's file."""

import json
import re
import textwrap
from dataclasses import dataclass, field

from vllm_compat.core.files import decode
from . import syntax

SOURCE_KEY = re.compile(r'"source":\s*\[?\s*')
# The other cell magics hold another language, or the text of a file.
PYTHON_MAGICS = re.compile(r"%%(time|timeit|capture|prun|debug|python3?)\b.*")
REWRITES = (
    (r"(?m)^(\s*)%(?:set_)?env[ \t]+(\w+)[= ].*", r'\1__import__("os").environ["\2"] = ""'),
    (r"(?m)^(\s*)%time[ \t]+", r"\1"),
    (r"(?m)^(\s*[\w, ]+=\s*)[!%].*", r"\1input()"),
)
COMMAND = re.compile(
    r"(?m)^([ \t]*)(?:[!%?](?:.*\\\n)*.*|[\w.]+\?+|(?:pip|conda|cd|ls) [\w./~-].*)$"
)


@dataclass
class Notebook:
    lines: list[str] = field(default_factory=list)
    # By cell, counted from 1, the line on which it starts.
    starts: dict[int, int] = field(default_factory=dict)
    unparsed: list[int] = field(default_factory=list)

    def cell_at(self, line: int) -> int:
        return max((cell for cell, start in self.starts.items() if start <= line), default=1)


def read_notebook(data: bytes) -> Notebook:
    """Read a notebook, or raise ValueError. One in another language than Python is empty."""
    text = decode(data)
    try:
        content = json.loads(text)
        metadata = content.get("metadata", {})
        language = metadata.get("kernelspec", {}).get("language")
        language = language or metadata.get("language_info", {}).get("name") or "python"
        is_python = str(language).lower().startswith("python")
        sources = [("".join(cell["source"]), cell["cell_type"]) for cell in content["cells"]]
    except (LookupError, TypeError, AttributeError):
        raise ValueError("it is not in the notebook format 4") from None
    places = [text.count("\n", 0, key.end()) for key in SOURCE_KEY.finditer(text)]
    notebook = Notebook()
    for number, (source, kind) in enumerate(sources if is_python else (), 1):
        if kind != "code":
            continue
        if len(places) == len(sources):
            notebook.lines += [""] * (places[number - 1] - len(notebook.lines))
        notebook.starts[number] = len(notebook.lines) + 1
        if (code := _as_python(source.replace("\r\n", "\n"))) is None:
            notebook.unparsed.append(number)
            code = re.sub(r"(?m)^", "# ", source)
        notebook.lines += code.removesuffix("\n").split("\n")
    return notebook


def _as_python(source: str) -> str | None:
    """Return a cell without IPython's magics and shell commands, and with every line in its place."""
    if source.lstrip().startswith("%%"):
        if not PYTHON_MAGICS.match(source.lstrip()):
            return ""
        source = PYTHON_MAGICS.sub("", source, count=1)
    plain = source
    for pattern, replacement in REWRITES:
        plain = re.sub(pattern, replacement, plain)
    plain = COMMAND.sub(lambda found: f"{found[1]}pass" + "\n" * found[0].count("\n"), plain)
    return next(filter(_parses, (source, plain, textwrap.dedent(plain))), None)


def _parses(code: str) -> bool:
    try:
        syntax.parse(code)
    except syntax.UNPARSABLE:
        return False
    return True
