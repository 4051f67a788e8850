"""Recognize the markers with which a template sets a turn's parts apart."""

import re

MARKER = re.compile(
    r"<[|｜][^<>\s]{1,40}>|</?[A-Za-z_][\w:.▁-]{0,40}\|?>|\[/?[A-Z_]{3,40}\]|◁/?\w{1,40}▷|｜\w{1,40}｜"
)
CLOSING = re.compile(r"^[<\[◁]\|?/|^<\w+\|>|(?<![a-z])(?:end|suffix)(?![a-z])", re.IGNORECASE)
SIDE = re.compile(r"[\W_]|start|begin|prefix|end|suffix", re.IGNORECASE)
THINKING = re.compile(r"think|thought|reason", re.IGNORECASE)
# OpenAI's format for gpt-oss, which vLLM reads with a library of its own and no template.
HARMONY = ("<|start|>", "<|channel|>", "<|message|>")


def tokens_in(text: str) -> list[str]:
    """Return the markers in the text that are likely to be tokens.

    A closing tag whose opening tag holds a name, such as `</function>`, is ordinary text.
    """
    found = dict.fromkeys(MARKER.findall(text))
    return [m for m in found if not m.startswith("</") or f"<{m[2:]}" in found]


def is_barred(marker: str) -> bool:
    """Return whether the marker has bars or no angle brackets, as special tokens often do."""
    return not marker.startswith("<") or "|" in marker or "｜" in marker


def last_in(text: str) -> str | None:
    """Return the marker with which the text ends."""
    found: list[str] = MARKER.findall(text)
    return found[-1] if found and text.rstrip().endswith(found[-1]) else None


def closing_of(opening: str, text: str) -> str | None:
    """Return the marker in the text that closes this one."""
    ends = filter(CLOSING.search, MARKER.findall(text))
    return next((end for end in ends if SIDE.sub("", end) == SIDE.sub("", opening)), None)


def thinking_pair(source: str) -> tuple[str, str] | None:
    """Return the markers that open and close thinking, where they mirror each other."""
    for marker in MARKER.findall(source):
        if THINKING.search(marker) and marker[1] not in "|｜" and not marker.endswith("|>"):
            name = marker[1:].removeprefix("/")
            return marker[0] + name, f"{marker[0]}/{name}"
    return None


def shared_start(first: str, second: str) -> int:
    """Return the length of what both start with, which never ends inside a marker."""
    pairs = enumerate(zip(first, second, strict=False))
    length = next((n for n, (a, b) in pairs if a != b), min(len(first), len(second)))
    inside = (m.start() for m in MARKER.finditer(first) if m.start() < length < m.end())
    return next(inside, length)
