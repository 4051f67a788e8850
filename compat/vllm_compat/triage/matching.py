"""Decide whether a finding is the failure that the report shows."""

import re
from collections.abc import Iterable
from typing import Any

from vllm_compat.core.results import Finding
from .reading.frames import Frame, frame_at, same_function
from .reading.misfits import misfit_of
from .reading.text import plain, redact
from .reading.tracebacks import Error, Failure

# These only carry a call along: the standard library, web servers, process pools, and torch.
CARRIERS = frozenset(
    {"python", "torch", "triton", "ray", "uvicorn", "starlette", "fastapi", "anyio", "uvloop"}
    | {"gradio", "sse_starlette", "click", "fire", "typer", "pydantic", "msgspec", "IPython"}
)
# vLLM's frames that differ between devices, and between a server and a script.
DEVICE_OR_SERVER = re.compile(
    r"vllm/(?:v1/)?(?:worker|executor|platforms|distributed|compilation|engine/multiprocessing"
    r"|entrypoints/(?:cli|launcher|(?:openai/)?api_server))\b"
)
COMPARED_FRAMES = 3
# Pythons disagree about which line of a statement is the failing one.
LINE_SLACK = 3
# Fewer words than this say too little without frames, or as the start of a longer message.
TELLING_WORDS = 4


def library_frames(frames: Iterable[Frame]) -> list[Frame]:
    """Return the libraries' frames. A comprehension stands for its function where that has no frame."""
    kept: list[Frame] = []
    for frame in frames:
        if frame.package is None or frame.package in CARRIERS:
            continue
        if not frame.is_comprehension:
            kept.append(frame)
        elif not (kept and kept[-1].file == frame.file):
            kept.append(Frame(frame.file, frame.line, "", frame.code, frame.package))
    # The frame that raised counts wherever it is.
    return [frame for frame in kept[:-1] if not DEVICE_OR_SERVER.match(frame.file)] + kept[-1:]


def _frame_of(entry: dict[str, Any]) -> Frame:
    folder = "" if entry["file"].startswith(("/", "<")) else "site-packages/"
    return frame_at(folder + entry["file"], entry["line"], entry["function"])


def is_same_crash(failure: Failure, finding: Finding) -> bool:
    if not finding.error or "frames" not in finding.details or failure.is_raised_by_reporter:
        return False
    error = Error.from_line(finding.error)
    ours = library_frames(map(_frame_of, finding.details["frames"]))
    theirs = library_frames(failure.frames)
    if failure.error is None:
        theirs = [frame for frame in theirs if not DEVICE_OR_SERVER.match(frame.file)]
        return len(theirs) > 1 and _occur_in_order(theirs[-COMPARED_FRAMES:], ours)
    if not theirs or failure.lacks_inner_frames:
        return is_same_error(failure.error, error) and (
            _occur_in_order(theirs[-1:], ours) if theirs else is_telling(failure.error)
        )
    if not (ours and _is_same_place(theirs[-1], ours[-1])):
        return False
    is_near = abs((theirs[-1].line or 0) - (ours[-1].line or 0)) <= LINE_SLACK
    if not (failure.error.message or is_near):
        return False  # One function may have several bare assertions.
    # Another client may have led to the same place, but not another part of the same library.
    callers = [frame for frame in theirs[-2:-1] if frame.package == theirs[-1].package]
    is_same = is_same_error(failure.error, error) or _lack_same_attribute(failure.error, error)
    return is_same and _occur_in_order(callers, ours)


def _is_same_place(one: Frame, other: Frame) -> bool:
    is_template = one.file == "<template>"
    return one.file == other.file and (is_template or same_function(one.function, other.function))


def _occur_in_order(wanted: list[Frame], frames: list[Frame]) -> bool:
    rest = iter(frames)
    return all(any(_is_same_place(frame, other) for other in rest) for frame in wanted)


def is_telling(error: Error) -> bool:
    """Return whether the message is long enough to identify an error by itself."""
    return len(error.message.split()) >= TELLING_WORDS


def is_same_error(theirs: Error, ours: Error) -> bool:
    """Return whether two errors are one. The report's may be cut short, or run on into prose."""
    # A server's answer and a log line have no type.
    if theirs.short_type not in (ours.short_type, ""):
        return False
    short, long = sorted((_words(theirs.message), _words(ours.message)), key=len)
    if len(short) < TELLING_WORDS:
        is_closed = ours.message.endswith("'") and theirs.message.startswith(ours.message)
        return short == long or is_closed
    misfits = misfit_of(theirs), misfit_of(ours)
    if misfits[0] and misfits[1]:
        return misfits[0].agrees_with(misfits[1])
    is_enough = len(short) * 2 >= len(_words(ours.message)) or len(short) > TELLING_WORDS * 2
    last = len(short) - 1
    return is_enough and short[:last] == long[:last] and long[last].startswith(short[last])


def is_quoted(theirs: Error, text: str) -> bool:
    """Return whether a text of ours has the start of the report's message."""
    start = " ".join(_words(theirs.message)[: 3 * TELLING_WORDS])
    return is_telling(theirs) and start in " ".join(_words(text))


def _words(message: str) -> list[str]:
    """Return the words, without the sizes, addresses and paths in which a miniature differs."""
    text = re.sub(r"[^\s'\"(]*/[^\s'\")]*|\barch:\w+", "PATH", redact(plain(message)))
    return re.findall(r"\w+", re.sub(r"\b0x[0-9a-f]+|\b\d+\b", "N", text))


def _lack_same_attribute(theirs: Error, ours: Error) -> bool:
    """Return whether both miss one attribute. A miniature's object may be of another class."""
    one, other = misfit_of(theirs), misfit_of(ours)
    if not (one and other) or one.is_about_builtin or other.is_about_builtin:
        return False
    return one.kind == other.kind == "field" and one.name == other.name


def is_same_misfit(failure: Failure, finding: Finding) -> bool:
    """Return whether a finding from source, which has no frames, is the reported failure."""
    theirs = misfit_of(failure.error)
    if not (theirs and failure.error and finding.error and finding.severity == "error"):
        return False
    error = Error.from_line(finding.error)
    if error.short_type == "ValidationError":  # The finding has only pydantic's first line.
        error = Error(error.type, f"{error.message} {finding.name} Unexpected keyword argument")
    ours = misfit_of(error)
    return ours is not None and theirs.agrees_with(ours)


def distance(failure: Failure, finding: Finding) -> int | None:
    """Return how many lines lie between the finding and a frame in its file, if there is one."""
    file = f"/{finding.file}"
    lines = [frame.line or 0 for frame in failure.frames if file.endswith(f"/{frame.file}")]
    return min((abs(line - (finding.line or 0)) for line in lines), default=None)
