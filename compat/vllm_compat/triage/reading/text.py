"""Undo what editors, terminals, loggers and web pages do to text, and make it safe to quote."""

import html
import json
import re
from collections import Counter
from collections.abc import Iterator

from vllm_compat.core.secrets import scrub_stranger

PLAIN_CHARACTERS = {
    **{code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)},  # The full-width forms of ASCII.
    **str.maketrans("\u3000\xa0\t“”‘’。、【】\r", "   \"\"''.,[]\n"),
    **dict.fromkeys(map(ord, "\0\ufeff\u200b\u2060")),
}
COLOUR = re.compile(r"(?:\x1b|\\x1b|\\u001b|\\033|\ufffd|␛)\[[0-9;]{0,30}[mK]")
# A traceback inside a JSON log record, or the repr of a string.
ESCAPED_FRAME = re.compile(r'File \\"|\\n {0,8}File "')
LEVEL = r"(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)"
CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?Z?"
PROCESS = re.compile(r"\([\w:.=\[\] -]{0,120}pid=\d{1,9}(?:, ip=[\w.:]{1,45})?\)|\[rank\d{1,5}\]:")
# As Compose, kubectl and mpirun start a line. A table's rows look alike, but do not repeat it.
CONTAINER = re.compile(
    r"(?m)^(?:[\w.-]{1,80} {1,60}\||\[pod/[\w./-]{1,200}\]|\[[\d,]{3,9}\]<std\w{3}>:)"
)
LEAST_REPEATS = 3
# One line as Docker and cloud loggers store it.
RECORD = re.compile(
    r"""(?m)^\{[^\n]{0,400}?"(?:log|textPayload)": ?("(?:\\[\\"/bfnrt]|\\u[0-9a-f]{4}|[^"\\\x00-\x1f])*").*"""
)
REPEATED = re.compile(r" \[repeated \d{1,9}x across cluster\].*")
# These are known wherever they stand, so also in a log that was flattened into one line.
LOG_PREFIX = re.compile(
    rf"(?:{PROCESS.pattern}"
    rf"|(?P<level>{LEVEL}) (?:\d{{4}}-)?\d\d-\d\d {CLOCK}(?: \[?[\w./]{{1,120}}:\d{{1,6}}\])?(?: \|)?"
    rf"|\[?\d{{4}}-\d\d-\d\d[ T]{CLOCK}\]?(?: \| {LEVEL} {{1,8}}\| \w{{1,40}} \|| std(?:out|err) [FP])?) ?"
)
# Left where a logger played a traceback down, since the program then went on.
HARMLESS = "\x01"
MARGIN = re.compile(r"(?m)^(?: {0,12}[>|](?: |$)){1,5}")
HOME = re.compile(
    r"(?:(?:/[\w.-]{1,40}){0,3}/(?:home\d?|Users)/|(?:[A-Za-z]:)?\\{1,2}Users\\{1,2})"
    r"""[^\s/\\'"]{1,80}|(?<![\w.])/root(?![\w-])"""
)


def undecorated(text: str) -> str:
    """Return the text without markup and colours, but with its loggers' prefixes."""
    text = (
        html.unescape(text).replace("\r\n", "\n").replace(HARMLESS, "").translate(PLAIN_CHARACTERS)
    )
    text = re.sub("<br ?/?>\n?|\n<br ?/?>", "\n", text)
    text = RECORD.sub(lambda record: json.loads(record[1]).removesuffix("\n"), text)
    lines = _by_process(REPEATED.sub("", COLOUR.sub("", text)))
    return "\n".join(lines).encode(errors="replace").decode()


def _by_process(text: str) -> Iterator[str]:
    """Yield the lines without their containers' names, and each process's traceback in one piece."""
    repeats = Counter(CONTAINER.findall(text))
    blocks, begun = list[list[str]](), dict[str, list[str]]()
    for line in text.split("\n"):
        found = CONTAINER.match(line)
        who = found[0] if found and repeats[found[0]] >= LEAST_REPEATS else ""
        line = line.removeprefix(who).removeprefix(" " if who else "")
        who += "".join(PROCESS.findall(line[:300]))
        if line.startswith("```"):
            begun.clear()
        if who not in begun:
            blocks.append([])
            if who and ("Traceback (" in line or 'File "' in line):
                begun[who] = blocks[-1]
        begun.get(who, blocks[-1]).append(line)
    return (line for block in blocks for line in block)


def plain(text: str) -> str:
    text = undecorated(text)
    if ESCAPED_FRAME.search(text):
        text = "\n".join(map(_unescaped, text.split("\n")))
    return MARGIN.sub("", LOG_PREFIX.sub(_instead_of_prefix, text))


def _unescaped(line: str) -> str:
    if not ESCAPED_FRAME.search(line):
        return line
    return re.sub(r"""\\([n"'\\])""", lambda found: found[1].replace("n", "\n"), line)


def _instead_of_prefix(found: re.Match[str]) -> str:
    is_harmless = found["level"] in ("DEBUG", "INFO", "WARNING")
    return HARMLESS if is_harmless and found.string.startswith("Traceback", found.end()) else ""


def without_prefix(line: str, prefix: str) -> str:
    """Strip an unknown logger's `prefix` from the line, whatever digits it has there."""
    shape, start = (re.sub(r"\d", "0", part) for part in (prefix, line[: len(prefix)]))
    return line[len(prefix) :] if shape == start else line


def redact(text: str) -> str:
    """Take home folders and credentials out of text that will be quoted."""
    return HOME.sub("~", scrub_stranger(text))
