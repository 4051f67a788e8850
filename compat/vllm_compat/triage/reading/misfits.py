"""Read Python's error messages about a name or a call that does not fit."""

from __future__ import annotations

import builtins
import itertools
import re
from dataclasses import dataclass

from .tracebacks import Error

MAX_QUOTE, MAX_HITS = 240, 20
NAME = r"'?(?P<name>[A-Za-z_]\w{0,200})'?"
OWNER = r"'?(?P<owner>[A-Za-z_][\w.<>]{0,200})'?"
FORMS = (
    ("import", "ImportError", rf"cannot import name {NAME} from (?!partially){OWNER}"),
    ("module", "ModuleNotFoundError ImportError", rf"No module named {OWNER}"),
    ("attribute", "AttributeError", rf"(?:module|type object) {OWNER} has no attribute {NAME}"),
    ("field", "AttributeError", rf"{OWNER}(?: object)? has no attribute {NAME}"),
    ("keyword", "TypeError", rf"{OWNER}\(\) got an unexpected keyword argument {NAME}"),
    ("keyword", "TypeError", rf"Unexpected keyword argument {NAME}"),
    (
        "keyword",
        "ValidationError",
        rf"\d+ validation errors? for {OWNER} {NAME} Unexpected keyword",
    ),
    ("twice", "TypeError", rf"{OWNER}\(\) got multiple values for argument {NAME}"),
    ("missing", "TypeError", rf"{OWNER}\(\) missing \d+ required [\w-]+ arguments?: {NAME}"),
    ("missing", "TypeError", rf"Missing required argument {NAME}"),
    (
        "count",
        "TypeError",
        rf"{OWNER}\(\) takes (?P<name>[\w ]{{1,80}} but \d+) (?:was|were) given",
    ),
)
CALLS = ("keyword", "twice", "missing", "count")


@dataclass(frozen=True)
class Misfit:
    """A name that is missing, or a call with the wrong arguments. `FORMS` has the kinds."""

    kind: str
    owner: str  # The module, class or function; empty where the error does not say.
    name: str

    @property
    def is_in_vllm(self) -> bool:
        return self.owner.partition(".")[0] == "vllm"

    @property
    def is_about_builtin(self) -> bool:
        return self.owner == "NoneType" or (self.owner[:1] != "_" and hasattr(builtins, self.owner))

    def agrees_with(self, other: Misfit) -> bool:
        if (self.kind, self.name) != (other.kind, other.name):
            return False
        if self.kind not in CALLS:
            return self.owner == other.owner
        # Python 3.9 leaves out the class, and Markdown the underscores of `__init__`.
        ours, theirs = ([p.strip("_") for p in m.owner.split(".") if p] for m in (self, other))
        return all(a == b for a, b in zip(ours[::-1], theirs[::-1], strict=False))


def misfit_of(error: Error | None) -> Misfit | None:
    if error is None:
        return None
    for kind, types, pattern in FORMS:
        found = re.match(pattern, error.message, re.ASCII)
        if found and error.short_type in types.split():
            parts = found.groupdict()
            owner = parts.get("owner", "").rstrip(".")
            owner += ".__init__" if error.short_type == "ValidationError" else ""
            return Misfit(kind, owner, parts.get("name", ""))
    return None


def misfit_within(text: str) -> Error | None:
    """Return the first such error in the text, where a wrapper or a retelling has dropped its type."""
    for kind, types, pattern in FORMS:
        # Prose says "it has no attribute x" too, and Python always quotes the name.
        hits = itertools.islice(re.finditer(rf"(?<![\w.<>]){pattern}", text, re.ASCII), MAX_HITS)
        if found := next((hit for hit in hits if kind == "count" or "'" in hit[0]), None):
            return Error(types.split()[0], found[0])
    return None


def gist(message: str) -> str:
    """Return the message's first sentence, to quote."""
    return message.split(". ")[0].rstrip(".").replace("`", "'")[:MAX_QUOTE]
