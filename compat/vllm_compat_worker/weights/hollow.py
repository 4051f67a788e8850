"""Lay out a checkpoint that takes no disk: links, and sparse files with real headers."""

from __future__ import annotations

import base64
import json
import math
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .formats import byte_count


def write_safetensors(path: Path, tensors: Mapping[str, tuple[str, Sequence[int]]]) -> None:
    """`tensors` has a type and a shape for each name. Every value reads as zero."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (dtype, shape) in tensors.items():
        size = byte_count(dtype, math.prod(shape))
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "xb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def write_fetched_ranges(ranges: Path, folder: Path) -> None:
    """Write a hub repository's weight files with just the parts that were fetched from them.

    `ranges` is a JSON file with each file's "length", and its "pieces" in base64 by offset.
    """
    for name, fetched in json.loads(ranges.read_bytes()).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with open(folder / name, "xb") as file:
            file.truncate(fetched["length"])
            for start, piece in fetched["pieces"].items():
                file.seek(int(start))
                file.write(base64.b64decode(piece))


def write_files(folder: Path, contents: dict[str, Any]) -> None:
    """Write each text as it is, and anything else as JSON."""
    for name, content in contents.items():
        text = content if isinstance(content, str) else json.dumps(content, indent=2)
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).unlink(missing_ok=True)  # It may be a link to the user's own file.
        (folder / name).write_text(text, encoding="utf-8")


def link_files(
    source: Path, folder: Path, written: dict[str, Any], without: tuple[str, ...] = ()
) -> None:
    """Fill `folder` with links to `source`, and with the `written` files in place of theirs.

    Files whose names have an ending of `without` are left out.
    """
    for path in source.iterdir():
        is_wanted = not (path.name.startswith(".") or path.name.endswith(without))
        if not is_wanted or os.path.lexists(folder / path.name):
            continue
        if path.is_dir():
            shutil.copytree(
                path, folder / path.name, copy_function=_link, ignore_dangling_symlinks=True
            )
        else:
            _link(str(path), str(folder / path.name))
    write_files(folder, written)


def _link(source: str, target: str) -> None:
    # vLLM refuses a settings file that leads out of the model's folder.
    is_copied = source.endswith(".json") and os.path.isfile(source)
    (shutil.copyfile if is_copied else os.symlink)(source, target)
