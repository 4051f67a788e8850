"""What triage concludes, and what that rests on."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from vllm_compat.core.results import Finding
from .reading.tracebacks import Failure
from .sentences import Text, sentence

Group = dict[str, Any]  # One [[group]] of a matrix.
ALL_READ = "The sources of every release were read."


@dataclass
class Account:
    """What was read, inferred and assumed on the way to an answer, and what is left to ask."""

    packages: dict[str, str] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(
        default_factory=lambda: {"read": [], "inferred": [], "assumed": []}
    )
    questions: list[Text] = field(default_factory=list)
    # What may have to do with the failure, and is not shown to be its cause.
    leads: list[Text] = field(default_factory=list)

    def note(self, how: str, text: str) -> None:
        if text not in self.notes[how]:
            self.notes[how].append(text)

    def lead(self, *texts: Text) -> None:
        self.leads = list(dict.fromkeys([*self.leads, *texts]))

    def ask(self, question: Text) -> None:
        if question not in self.questions:
            self.questions.append(question)


@dataclass
class Fix:
    summary: Text
    # The rest of a finding's fix: "verified", and perhaps "install", "python", "serve", "script".
    details: dict[str, Any] = field(default_factory=lambda: {"verified": False})

    @classmethod
    def of_check(cls, fix: dict[str, Any] | None) -> Fix | None:
        """Return a check's fix. Its summary is English, so the Chinese leads with its command."""
        if not fix:
            return None
        summary = chinese = fix["summary"]
        if fix.get("install"):
            chinese = sentence("fix-by-installing", command=fix["install"], summary=summary).zh
        elif fix.get("serve"):
            chinese = sentence("fix-by-flags", flags=fix["serve"], summary=summary).zh
        return cls(Text(summary, chinese), fix)


@dataclass
class Answer:
    verdict: str
    cause: Text
    layer: str | None = None
    failure: Failure | None = None  # The one that this answers, where a report has several.
    fix: Fix | None = None
    finding: Finding | None = None
    evidence: str | None = None  # What was run or read.
    affected: str | None = None
    remarks: list[str] = field(default_factory=list)
    # The part of the matrix that shows it. Without any, the whole set-up is kept.
    groups: list[Group] = field(default_factory=list)
    advice: Text = field(default_factory=Text)  # What the sources offer beside a verified fix.

    @property
    def is_settled(self) -> bool:
        return self.verdict in ("reproduced", "explained")


@dataclass(frozen=True)
class Fault:
    """A fault of the reported set-up that the sources show."""

    code: str
    name: str
    cause: Text
    change: Text
    # Those that it brings about, even where the report does not speak of `name`.
    symptoms: tuple[str, ...] = ()
    is_sure: bool = True  # False where it is one only on some of the releases that may be meant.
    layer: str = "client"

    def as_answer(self, failure: Failure | None = None) -> Answer:
        return Answer(
            "explained", self.cause, self.layer, failure, Fix(self.change), None, ALL_READ
        )
