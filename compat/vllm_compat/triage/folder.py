"""Triage's own files in the output folder.

They are meant to be edited, so each ends with a digest of itself. A file without the right one is
somebody's work, and is never written over.
"""

import os
from pathlib import Path

import tomli_w

from vllm_compat.core.errors import UsageError
from vllm_compat.core.files import digest, write_atomically
from .answer import Group

REPLY_FILE = "reply.md"
MATRIX_FILE = "matrix.toml"
COMMENTS = {".md": "<!-- {} -->\n", ".toml": "# {}\n"}
HEADER = "# {}\n# Edit it, then: vllm-compat run matrix.toml\n\n"


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        for name in (REPLY_FILE, MATRIX_FILE):
            self._refuse_if_edited(path / name)

    def _refuse_if_edited(self, path: Path) -> None:
        if not os.path.lexists(path):
            return
        text = path.read_text("utf-8", "replace") if os.path.isfile(path) else ""
        body = "".join(text.splitlines(keepends=True)[:-1])
        if text != _with_digest(body, path.suffix):
            raise UsageError(
                f"{str(path)!r} was edited, or not written by vllm-compat; choose another --out."
            )

    def write(self, name: str, text: str) -> None:
        self._refuse_if_edited(self.path / name)
        write_atomically(self.path / name, _with_digest(text, Path(name).suffix))

    def write_input(self, stem: str, suffix: str, text: str) -> str:
        """Write a file for the matrix to name, and return its name, which depends on its content."""
        name, data = f"{stem}-{digest(text)[:8]}{suffix}", text.encode()
        while os.path.lexists(path := self.path / name):
            if os.path.isfile(path) and path.read_bytes() == data:
                return name
            name = f"{stem}-{digest(name)[:8]}{suffix}"
        write_atomically(path, data)
        return name


def _with_digest(body: str, suffix: str) -> str:
    return body + COMMENTS[suffix].format(f"vllm-compat triage {digest(body)[:8]}")


def matrix_text(groups: list[Group], remark: str) -> str:
    return HEADER.format(remark) + tomli_w.dumps({"group": groups})
