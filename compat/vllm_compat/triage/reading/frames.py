"""One line of a traceback, with its path reduced to what is the same on every machine."""

import re
from dataclasses import dataclass

from .names import CLIENTS, LIBRARIES

TEMPLATE = "<template>"
STANDARD_LIBRARY = re.compile(r"/lib(?:64)?/python[\d.]*/|^<frozen ", re.IGNORECASE)
PACKAGE_NAME = re.compile(r"[A-Za-z]\w{0,60}", re.ASCII)


@dataclass(frozen=True)
class Frame:
    # From the package's folder on, or only the file's name where the code is the user's own.
    file: str
    line: int | None
    function: str
    code: str = ""
    # The import name, "python" for the standard library, or None for the user's own code.
    package: str | None = None

    @property
    def is_comprehension(self) -> bool:
        return self.function in ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f" in {self.function}" if self.function else "")


def frame_at(path: str, line: int | None, function: str, code: str = "") -> Frame:
    file, package = _locate(re.sub(r"[\\/]+", "/", path.strip()))
    return Frame(file, line, function.rpartition(".")[2], code, package)


def _locate(path: str) -> tuple[str, str | None]:
    if path in (TEMPLATE, "<unknown>"):
        return TEMPLATE, "jinja2"
    _, is_installed, inside = path.rpartition("-packages/")
    if is_installed:
        top = inside.partition("/")[0].removesuffix(".py")
        return inside, top if PACKAGE_NAME.fullmatch(top) else None
    *folders, name = path.split("/")
    if STANDARD_LIBRARY.search(path):
        return name, "python"
    start = _start_of_package(folders)
    return (name, None) if start is None else ("/".join([*folders[start:], name]), folders[start])


def _start_of_package(folders: list[str]) -> int | None:
    """Return where the package starts in a checkout. Clients and homes have vllm folders too."""
    known = [
        index
        for index, folder in enumerate(folders)
        if folder in (*CLIENTS, *LIBRARIES, "jinja2")
        if index == 0 or folders[index - 1] not in ("home", "Users", "envs")
    ]
    # A repository is usually named after the package in it.
    nested = [index for index in known if index and folders[index - 1] in (folders[index], "src")]
    clients = [index for index in known if folders[index] in CLIENTS]
    return next(iter(nested[-1:] or clients or known), None)


def same_function(one: str, other: str) -> bool:
    """Return whether two names are one, although Markdown eats the underscores of `__init__`."""
    return not one or not other or one.strip("_*") == other.strip("_*")
