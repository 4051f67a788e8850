"""The server's flags, adapters and card that a report gives."""

import itertools
import re

from vllm_compat.runtime.cards import KNOWN

MAX_FLAGS, MAX_COMMANDS = 60, 10
START = re.compile(
    r"(?:vllm serve|vllm\.entrypoints\.openai\.api_server|vllm-openai\S{0,40})(?=\s)"
)
COMMAND = re.compile(r"(?:\\ ?\n|\n(?= {0,20}--)|[^\n`]){0,4000}")
FLAG = re.compile(
    r"""(?<!\S)(--[a-z][\w.-]{0,60}|-tp|-pp|-q)(?:(?:=| {1,20})(?![-\\])('[^'\n]{0,400}'|\S{1,400}))?"""
)
# No path, address or dotted name, which a release might open or import.
HARMLESS = re.compile(r"""(?:[\w=:,{}\[\]" -]|(?<=\d)\.(?=\d)){1,400}""", re.ASCII)
NAMING_CODE = re.compile(r"(?i)^--config$|plugin|middleware|cls|processors|template$|key|token$")
CARD = re.compile(
    rf"(?i)\b(?:nvidia|tesla|gpus?|显卡)[^\n]{{0,40}}?\b({'|'.join(KNOWN)})\b(-SXM4-40|-PCIE-40)?"
)


def find_flags(text: str) -> dict[str, str | None]:
    """Return the first server command's flags. A value that may not be passed on is None."""
    starts = itertools.islice(START.finditer(text), MAX_COMMANDS)
    commands = filter(None, (COMMAND.match(text, start.end()) for start in starts))
    return next(filter(None, (flags_in(command[0]) for command in commands)), {})


def flags_in(words: str) -> dict[str, str | None]:
    flags: dict[str, str | None] = {}
    for found in itertools.islice(FLAG.finditer(words), MAX_FLAGS):
        flag, value = found.groups("")
        value = value.strip("'")
        is_harmless = not value or (HARMLESS.fullmatch(value) and not NAMING_CODE.search(flag))
        flags[flag.replace("_", "-")] = value if is_harmless else None
    return flags


def find_adapters(text: str) -> list[str]:
    found = re.finditer(r"""lora[_-]modules[ =]{1,3}['"]?[\w.-]{1,80}=([\w./-]{1,200})""", text)
    return [module[1] for module in itertools.islice(found, 2)]


def find_card(text: str) -> str | None:
    found = CARD.search(text)
    return found and found[1].lower() + "-40gb" * bool(found[2])


def find_writer(text: str) -> str | None:
    """Return the transformers that saved the checkpoint, as its config says."""
    found = re.search(r"""transformers_version['"]?: ?['"](\d{1,2}\.\d{1,3}\.\d{1,3})""", text)
    return found and found[1]
