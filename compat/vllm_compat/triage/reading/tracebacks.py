"""Find tracebacks by their frames and exceptions, so that line breaks do not matter."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from .frames import Frame, frame_at
from .text import HARMLESS, redact, without_prefix

MAX_TOKENS = 20_000
MAX_FAILURES = 8
MAX_FRAMES = 200
MAX_MESSAGE = 900
MAX_CODE = 300
# A frame's code, with the lines around it that some printers add, is no longer than this.
MAX_GAP = 2000
FUNCTION = r"top-level template code|<\w{1,20}>|(?!File\b)[\w.*]{1,120}"
PATH = r"""(?<![^\s│'"])[^\s│'":]{1,400}\.py"""
TOKEN = re.compile(
    r"(?P<header>Traceback \(most recent call last\))"
    r"|(?P<cause>The above exception was the direct cause)"
    r"|(?P<context>During handling of the above exception)"
    r'|File\s{0,80}"(?P<path>[^"\n]{1,400})"\s{0,3},\s{0,80}line\s{0,80}(?P<line>\d{1,7})'
    rf"(?:\s{{0,3}},\s{{0,80}}in {{0,3}}(?P<function>{FUNCTION})?)?"
    # As IPython, rich and pytest print a frame.
    rf"|(?P<path2>{PATH}):(?P<line2>\d{{1,7}})[,:]? in (?P<function2>{FUNCTION})"
    r"|(?<![\w.])(?P<type>(?:[a-z_]\w{0,40}\.){0,8}"
    r"(?:[A-Z]\w{0,60}(?:Error|Exception|NotFound|Interrupt)|Exception|StopIteration)"
    r"|(?:[a-z_]\w{0,40}\.){1,8}(?:errors|exceptions)\.[A-Z]\w{1,60})"
    r"(?:\(\w{1,60}\)(?=: ray::))?(?:(?P<colon>:)|(?= {0,80}(?:\n|$|During h|The above)))",
    re.ASCII,
)
AFTER_KEYWORD = re.compile(r"\b(?:except|class) \Z")
IN_STATEMENT = re.compile(r"""(?:\b(?:raise|except|from|import) |[(\['"=]|[\w=], |= )\Z""")
END_OF_MESSAGE = re.compile(
    r'\n|`{3}|Traceback \(most|During handling of|The above exception|File "|(?<=[^`]{80})`$'
)
POINTED_AT = re.compile(r"(?:-{1,6}>|❱) {0,3}\d{1,7} ([^\n]{0,400})")
INTERRUPTION = re.compile(r"(?m)`{3}|^ {0,20}[\[(<]?(?:\.{3}|…)")
# Actor frameworks put the process that failed in front of its message.
PROCESS_TAG = re.compile(r"^\[[^\]]{0,80}pid=\d{1,9}\] ")
PYDANTIC_CAUSE = re.compile(r"\b(Value error|Assertion failed), ([^\n]*?)(?: \[type=|\n|$)")


@dataclass(frozen=True)
class Error:
    type: str
    message: str

    @classmethod
    def from_line(cls, line: str) -> Error:
        kind, _, message = line.partition(":")
        return cls(kind.strip(), message.strip())

    @property
    def short_type(self) -> str:
        return self.type.rpartition(".")[2]

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.type, self.message)))


@dataclass(frozen=True)
class Failure:
    """The root exception of one chain, under the frames of every wrapper, outermost first."""

    frames: tuple[Frame, ...] = ()
    error: Error | None = None  # None where the traceback is cut off.
    lacks_inner_frames: bool = False
    starts_at_top: bool = False
    form: str = "exception"  # Or one of those in `plain_errors`.
    # Where there are no frames, the line of code that stands above the error.
    code: str = dataclasses.field(default="", compare=False)

    @property
    def raiser(self) -> Frame | None:
        """The frame that raised the error, if the report has it."""
        return self.frames[-1] if self.frames and not self.lacks_inner_frames else None

    @property
    def is_raised_by_reporter(self) -> bool:
        return self.raiser is not None and self.raiser.package is None

    def within(self, *packages: str) -> list[Frame]:
        return [frame for frame in self.frames if frame.package in packages]


@dataclass
class _Traceback:
    link: str | None = None  # How it follows from the one before: "cause" or "context".
    has_header: bool = False
    is_harmless: bool = False
    frames: list[Frame] = dataclasses.field(default_factory=list)
    error: Error | None = None
    lacks_inner_frames: bool = False
    code: str = ""


def find_failures(text: str) -> list[Failure]:
    chains: list[list[_Traceback]] = []
    for traceback in _tracebacks(text):
        if traceback.link and chains:
            chains[-1].append(traceback)
        else:
            chains.append([traceback])
    found: dict[Failure, Failure] = {}
    for failure in (_root(chain) for chain in chains if not chain[0].is_harmless):
        # A title repeats the error, without the code that led to it.
        found[failure] = failure if "(" in failure.code else found.get(failure, failure)
    framed = [failure for failure in found.values() if failure.frames]
    loose = [failure for failure in found.values() if failure.error and not failure.frames]
    if whole := [failure for failure in framed if failure.error]:
        # Several processes print the same traceback, and a paste may end inside any of them.
        return whole[:MAX_FAILURES]
    # A title often has the error that the traceback below it lacks. A web client's is not it.
    told = [f.error for f in loose if f.error and re.match(r"\w+$|jinja2\.", f.error.type)]
    if framed and told:
        return [dataclasses.replace(failure, error=told[0]) for failure in framed[:MAX_FAILURES]]
    return (framed + loose)[:MAX_FAILURES]


def _root(chain: list[_Traceback]) -> Failure:
    """Return the chain's root: as in the worker, the last handler's error that has a message."""
    start = 0
    for index, traceback in enumerate(chain):
        if traceback.link == "context" and traceback.error and traceback.error.message:
            start = index
    root = chain[start]
    frames = [frame for traceback in reversed(chain[start:]) for frame in traceback.frames]
    lacks_inner = root.lacks_inner_frames or root.error is None
    has_header = chain[-1].has_header
    return Failure(tuple(frames[-MAX_FRAMES:]), root.error, lacks_inner, has_header, code=root.code)


def _tracebacks(text: str) -> Iterator[_Traceback]:
    tokens = [t for t in itertools.islice(TOKEN.finditer(text), MAX_TOKENS) if not _is_code(t)]
    current, frames_end = _Traceback(), 0
    for token, following in itertools.zip_longest(tokens, tokens[1:]):
        if token["header"] or token["cause"] or token["context"]:
            if current.frames:
                yield current
                current = _Traceback()
            if token["header"]:
                current.has_header = True
                current.is_harmless = text[token.start() - 1 : token.start()] == HARMLESS
            else:
                current.link = token.lastgroup
        elif not token["type"]:
            current.frames.append(_frame(token, following))
            frames_end = token.end()
        elif token.start() < frames_end or not (token["colon"] or current.frames):
            continue
        else:
            error, is_unwrapped = _error(token)
            if current.frames and _is_apart(text, frames_end, token.start()):
                is_elided = token.start() - frames_end < MAX_GAP and "." not in error.type
                current.error = error if is_elided and token["colon"] else None
                current.lacks_inner_frames = True
                yield current
                current = _Traceback()
            current.error, current.lacks_inner_frames = error, is_unwrapped
            above = text[max(token.start() - MAX_CODE, 0) : token.start()].split("\n")[-2:-1]
            current.code = "" if current.frames else redact("".join(above).strip(" ^~"))
            yield current
            # A message may quote another exception.
            current, frames_end = _Traceback(), token.end() + len(error.message)
    if current.frames:
        yield current


def _is_code(token: re.Match[str]) -> bool:
    before = token.string[max(token.start() - 8, 0) : token.start()]
    pattern = AFTER_KEYWORD if token["colon"] else IN_STATEMENT
    return bool(token["type"] and pattern.search(before))


def _is_apart(text: str, start: int, end: int) -> bool:
    return end - start > MAX_GAP or bool(INTERRUPTION.search(text[start:end]))


def _frame(token: re.Match[str], following: re.Match[str] | None) -> Frame:
    text = token.string
    end = min(following.start() if following else len(text), token.end() + MAX_GAP)
    before = text[max(token.start() - MAX_CODE, 0) : token.start()]
    prefix = before.rpartition("\n")[2].rstrip()
    return frame_at(
        token["path"] or token["path2"],
        int(token["line"] or token["line2"]),
        token["function"] or token["function2"] or "",
        _code(text[token.end() : end], prefix, is_standard=bool(token["path"])),
    )


def _code(gap: str, prefix: str, is_standard: bool) -> str:
    if pointed := POINTED_AT.search(gap):
        lines = [pointed[1].replace("│", " ")]
    else:
        lines = [without_prefix(line, prefix) for line in gap.split("\n")]
        lines = [line for line in lines[0 if is_standard else 1 :] if line.strip()]
    # Newer Pythons underline the part that failed, and only the first line is the frame's own.
    code = re.split(r' [~^]{2,}| \^(?: |$)|`{3}|File "', f" {lines[0]}" if lines else "")[0]
    return redact(" ".join(code.split()))[:MAX_CODE]


def _error(token: re.Match[str]) -> tuple[Error, bool]:
    """Return the error, and whether it came out of a wrapper that hides its frames."""
    rest = token.string[token.end() : token.end() + MAX_GAP] if token["colon"] else ""
    if token["type"].endswith("ValidationError"):
        if cause := PYDANTIC_CAUSE.search(rest):
            kind = "ValueError" if cause[1] == "Value error" else "AssertionError"
            return Error(kind, _tidy(cause[2])), True
        # pydantic names the field, and then the problem, on lines of their own.
        rest = re.sub(r"\s+", " ", rest.partition("[type=")[0]) if "[type=" in rest else rest
    message = END_OF_MESSAGE.split(rest, maxsplit=1)[0]
    opening = token.string[token.start() - 1 : token.start()]
    if opening and opening in '`"':
        message = message.rpartition(opening)[0] or message
    return Error(token["type"], _tidy(message)), False


def _tidy(message: str) -> str:
    return redact(PROCESS_TAG.sub("", " ".join(message.split())))[:MAX_MESSAGE]
