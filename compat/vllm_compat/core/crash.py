"""A failure that the worker observed."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass, field
from typing import Any

from .results import Finding
from .secrets import scrub

MAX_LINE = 400
KEPT_FRAMES = 30
SET_OF_NAMES = re.compile(r"\{'[^']*', '")


@dataclass(frozen=True)
class Frame:
    module: str
    file: str
    line: int | None
    function: str
    code: str
    conditions: list[str] = field(default_factory=list)

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def short_file(self) -> str:
        return self.file.rpartition("-packages/")[2]


@dataclass(eq=False)
class Crash(Exception):
    """An exception's root cause; or, with `ending`, a process that died or did not answer."""

    type: str
    message: str
    deliberate: bool = False
    wrapped: bool = False
    line: int | None = None
    frames: list[Frame] = field(default_factory=list)
    missing_module: str | None = None  # The name that a ModuleNotFoundError carries.
    ending: str | None = None  # "timeout", a signal's name, or "exit".
    seconds: float | None = None  # The limit that a timeout ran into.

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Crash:
        frames = [Frame(**frame) for frame in data["frames"]]
        return cls(**{**data, "message": scrub(data["message"]), "frames": frames})

    @classmethod
    def from_exit(cls, status: int) -> Crash:
        ending = signal.Signals(-status).name if status < 0 else "exit"
        how = f"by {ending}" if status < 0 else f"with status {status}"
        return cls("ProcessDied", f"the process ended {how}", ending=ending)

    @property
    def summary(self) -> str:
        """The line that ends the traceback."""
        first = next(iter(self.message.strip().splitlines()), "")
        first = SET_OF_NAMES.split(first)[0].rstrip()  # Its order differs from run to run.
        return (f"{self.type}: {first}" if first else self.type)[:MAX_LINE]

    @property
    def is_refusal(self) -> bool:
        """Whether somebody wrote this error for the user, rather than for a developer."""
        return self.deliberate and self.type not in ("AssertionError", "KeyError", "AttributeError")

    def innermost(self, *packages: str) -> Frame | None:
        return next((frame for frame in reversed(self.frames) if frame.package in packages), None)

    @property
    def cause(self) -> tuple[str, str | None]:
        """What stays the same when one fault shows in several models or releases."""
        if self.ending:  # Its words are ours, and so stay out of a finding's id.
            return self.ending, None
        place = self.innermost("vllm", "transformers")
        wording = re.sub(r"0x[0-9a-f]+|\d+", "N", self.summary)
        return wording, place.module if place else None

    @property
    def library_frames(self) -> list[dict[str, Any]]:
        """The traceback without our own frames, outermost first, as `results.json` keeps it."""
        return [
            {"file": frame.short_file, "line": frame.line, "function": frame.function}
            for frame in self.frames
            if frame.package != "vllm_compat_worker"
        ][-KEPT_FRAMES:]

    @property
    def involves_tokenizer(self) -> bool:
        return any("tokeniz" in frame.module for frame in self.frames)

    def locate(self, finding: Finding) -> None:
        if place := self.innermost("vllm", "transformers"):
            finding.file, finding.line = place.short_file, place.line
        finding.details.update(self.evidence)

    @property
    def evidence(self) -> dict[str, Any]:
        """What a finding keeps of it, in its details."""
        return {"frames": self.library_frames, **({"timed_out": True} if self.seconds else {})}

    def __str__(self) -> str:
        return self.summary
