"""The containers of a Compose file."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from . import shell
from .documents import Node
from .launches import Container, Host, mount_of, read_beside, variables_in
from .words import Variable, Variables, Word, variables_of

INTERPOLATION = (
    r"\$(?:\$|(?P<bare>[A-Za-z_]\w*)|\{(?P<name>\w+)(?:(?P<how>:?[-?+])(?P<other>[^}]*))?\})"
)


def containers_in(document: Node) -> Iterator[Container]:
    settings = _environment_file(".env", document.file)

    def filled(word: Word) -> Word:
        def value(found: re.Match[str]) -> Word:
            if (name := found["bare"] or found["name"]) is None:
                return word.group(found).part(1)
            if name in settings and "+" not in (found["how"] or ""):
                return settings[name].value
            if "-" in (found["how"] or ""):
                return word.group(found, "other")
            return word.group(found).unknown(f"${name}")

        return word.replacing(INTERPOLATION, value)

    def command(node: Node) -> list[Word]:
        words = [filled(word) for word in node.words()]
        return _split(words[0]) if node.word else words

    folder = document.file.source.folder
    for _, service in document["services"].pairs():
        variables: Variables = {}
        for entry in service["env_file"].items() or [service["env_file"]]:
            variables |= _environment_file(entry.text or entry["path"].text, document.file)
        variables |= variables_of(*map(filled, service["environment"].words()))
        for name, node in service["environment"].pairs():
            word = node.word or name.unknown(f"${name.text}")
            variables[name.text] = Variable(name, filled(word))
        mounts: dict[str, Path | Word] = {}
        for volume in service["volumes"].items():
            long = f"{volume['source'].text}:{volume['target'].text}"
            mounts |= mount_of(filled(volume.word or volume.raw.saying(long)), folder)
        image, directory = service["image"].word, service["working_dir"].text or "/"
        host = Host(folder, image and filled(image), mounts, directory, _gpus(service))
        entrypoint = command(service["entrypoint"]) if service["entrypoint"] else None
        yield Container(host, entrypoint, command(service["command"]), variables)


def _split(line: Word) -> list[Word]:
    """Split a command as Compose does: at any white space, and without expanding anything."""
    outside_quotes = r"""(?s)'[^']*'|"(?:\\.|[^"\\])*"|\\.|[\n$`#]"""

    def plain(found: re.Match[str]) -> Word:
        matched = line.group(found)
        if found[0] in ("\n", "\\\n"):
            return matched.saying(" ")
        if found[0][0] in "'\\":
            return matched
        special = r"(?<!\\)[$`]" if len(found[0]) > 1 else "."
        return matched.replacing(
            special, lambda m: matched.joining([matched.saying("\\"), matched.group(m)])
        )

    return shell.split(line.replacing(outside_quotes, plain), {})


def _environment_file(name: str, file: Word) -> Variables:
    path = file.source.folder / name
    return variables_in(read_beside(path, file.source)) if os.path.isfile(path) else {}


def _gpus(service: Node) -> int | None:
    for device in service["deploy"]["resources"]["reservations"]["devices"].items():
        if re.fullmatch(r"\d{1,4}", device["count"].text):
            return int(device["count"].text)
        if listed := device["device_ids"].words():
            return sum(len(word.text.split(",")) for word in listed)
    return None
