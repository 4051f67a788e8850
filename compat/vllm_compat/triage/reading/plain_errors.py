"""Find the errors that are no tracebacks: a parser's refusal, an HTTP body, a log line, a quotation."""

import dataclasses
import itertools
import re
from collections.abc import Iterator

from .misfits import misfit_of, misfit_within
from .text import plain, redact, undecorated
from .tracebacks import MAX_MESSAGE, Error, Failure

USAGE, HTTP, LOG, QUOTE = "usage", "http", "log", "quote"
MAX_EACH = 4
MAX_LOOKED_AT = 200
LEAST_WORDS = 5
REFUSING = re.compile(
    r"(?i)\b(?:must|requires?|required|not?|cannot|invalid|exceeds?|greater|larger|less|unknown|only"
    r"|unsupported|most|expected|failed|missing|already|out of)\b"
)
OWN_WORDS = re.compile(r"\b(?:I|[Mm]y|me|[Oo]ur)\b")
QUOTED = re.compile(r"""(?:(?<![\\\w])["`]|: ?)([A-Z][^"\n]{30,2000})""")
FRAMES = ("Traceback (", "File ")
PATTERNS = {
    USAGE: r"((?:\bunrecognized arguments|(?:(?<=error: )|^|(?<=`))(?:argument -[\w/-]{1,80}|ambiguous option)): ?"
    r"[^\n`]{1,2000}(?:\n {1,4}Input should[^\n\[]{1,80})?)",
    HTTP: r"""['"](?:message|detail)\\?['"] ?: ?\\?(?:"((?:\\.|[^"\\\n]){10,2000})|'((?:\\.|[^'\\\n]){10,2000}))""",
    LOG: r"\b(?:ERROR|WARNING|[A-Z]\w{0,20}Warning:) (?:[^\n\]]{0,80}\] )?([A-Za-z`'\"-][^\n]{20,2000})",
    QUOTE: r"""(?m)(?:^|[`":*>] ?)([\w`'"\\-][ -~]{20,2000})""",
}


def find(pasted: str) -> dict[str, list[Failure]]:
    """Return the errors by form. A log line or a quotation counts only if a release has its words."""
    text, raw = plain(pasted), undecorated(pasted)
    found = {}
    for form in PATTERNS:
        messages = list(dict.fromkeys(_messages(form, raw if form in (LOG, QUOTE) else text)))
        if form == QUOTE:
            messages = [m for m in messages if REFUSING.search(m) and not OWN_WORDS.search(m[:40])]
        found[form] = [Failure(error=Error("", words), form=form) for words in messages[:MAX_EACH]]
    return found


def unwrapped(failure: Failure) -> Failure:
    """Return the failure with the error about a name or a call that its own error only carries."""
    if failure.error is None or misfit_of(failure.error):
        return failure
    inner = misfit_within(failure.error.message.replace("\\n", " "))
    if inner is None:
        return failure
    return dataclasses.replace(failure, error=inner, lacks_inner_frames=True, form="exception")


def _messages(form: str, text: str) -> Iterator[str]:
    matches = list(itertools.islice(re.finditer(PATTERNS[form], text, re.MULTILINE), MAX_LOOKED_AT))
    warnings = [found for found in matches if form == LOG and not found[0].startswith("ERROR")]
    # Among many warnings, none is what the report is about.
    kept = (found for found in matches if len(warnings) < MAX_EACH or found not in warnings)
    lines = (found[found.lastindex or 0] for found in kept)
    # In prose, a message follows a colon or stands in quotes.
    parts = (p for line in lines for p in (QUOTED.findall(line) if form == QUOTE else []) or [line])
    for part in parts:
        message = part.replace("\\n", " ")
        message = " ".join(re.sub(r"""\\(['"])""", r"\1", message).split()).rstrip("`*")
        if form == HTTP and (inner := next(_messages(HTTP, message), None)):  # Through a proxy.
            message = inner
        is_message = len(message.split()) >= (
            3 if form == HTTP else LEAST_WORDS
        ) and not message.startswith(FRAMES)
        if form == USAGE or is_message:
            yield redact(message)[:MAX_MESSAGE]
