"""The scripts and archives that the page hands over."""

import base64
import functools
import io
import posixpath
import re
import shlex
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vllm_compat.core.results import PACKED_FILE

# Of all that one page carries. Past it, the page names the script's place in the results folder.
MAX_BYTES = 30_000_000


class Downloads:
    """Collects what a page offers. A part that several scripts have is kept once."""

    def __init__(self, root: Path, names: Iterable[str]) -> None:
        """`names` are the files that were written under `root`. No others are read."""
        self.root, self.parts, self._size = root, dict[str, int](), 0
        self._folders: dict[str, list[str]] = {}
        for name in sorted(names):
            self._folders.setdefault("/".join(name.split("/")[:2]), []).append(name)

    def offer(self, script: str | None) -> dict[str, Any] | None:
        """Return the file's name, its parts by number, and the command that then runs it."""
        if not script:
            return None
        folder, name = posixpath.split(script)
        files = self._folders.get(folder, [])
        in_place = {"command": f"uv run {shlex.quote(script)}"}
        if script not in files:
            return in_place
        states = tuple((file, *_state(self.root / file)) for file in files)
        if sum(size for _, size, _ in states) > MAX_BYTES:
            return in_place
        text = (self.root / script).read_bytes().decode("utf-8", "replace")
        # A reproduction and its fix share a folder, and one may need what the other does not.
        beside = {file.split("/")[2] for file in files}
        is_alone = not any(other in text for other in beside if not other.endswith(".py"))
        if is_alone:
            parts, command = re.split(f"(?={PACKED_FILE})", text), f"uv run {shlex.quote(name)}"
        else:
            top = posixpath.basename(folder)
            parts, inner, name = [_archive(self.root, states)], f"{top}/{name}", f"{top}.zip"
            command = f"python3 -m zipfile -e {shlex.quote(name)} . && uv run {shlex.quote(inner)}"
        added = sum(len(part) for part in parts if part not in self.parts)
        if self._size + added > MAX_BYTES:
            return in_place
        self._size += added
        numbers = [self.parts.setdefault(part, len(self.parts)) for part in parts]
        return {"name": name, "isArchive": not is_alone, "parts": numbers, "command": command}


def _state(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@functools.lru_cache(maxsize=64)  # The page is written again after each cell.
def _archive(root: Path, states: tuple[tuple[str, int, int], ...]) -> str:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, _, _ in states:
            member = zipfile.ZipInfo(name.partition("/")[2])  # Without a time, so runs agree.
            archive.writestr(member, (root / name).read_bytes(), zipfile.ZIP_DEFLATED)
    return base64.b64encode(buffer.getvalue()).decode()
