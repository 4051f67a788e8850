"""Find the errors that are no tracebacks: a parser's refusal, an HTTP body, a log line, a quotation."""

import itertools
import re
from collections.abc import Iterator

from .text import plain, redact, undecorated
from .tracebacks import MAX_MESSAGE, Error, Failure

USAGE, HTTP, LOG, QUOTE = "usage", "http", "log", "quote"
MAX_EACH = 3
MAX_LOOKED_AT = 200
LEAST_WORDS = 5
REFUSING = re.compile(
    r"(?i)\b(?:must|requires?|not?|cannot|invalid|exceeds?|greater|unknown|only)\b"
)
QUOTED = re.compile(r"""(?:(?<![\\\w])["`]|: ?)([A-Z][^"\n]{30,2000})""")
FRAMES = ("Traceback (", "File ")
PATTERNS = {
    USAGE: r"(?:\berror: |^|`)((?:unrecognized arguments|argument -[\w/-]{1,80}|ambiguous option): [^\n`]{1,2000})",
    HTTP: r"""['"](?:message|detail)\\?['"] ?: ?\\?(?:"((?:\\.|[^"\\\n]){10,2000})|'((?:\\.|[^'\\\n]){10,2000}))""",
    LOG: r"\b(?:ERROR|WARNING|[A-Z]\w{0,20}Warning:) (?:[^\n\]]{0,80}\] )?([A-Za-z`'\"-][^\n]{20,2000})",
    QUOTE: r"""(?m)(?:^|[`":] ?)([\w`'"\\-][ -~]{20,2000})""",
}


def find(pasted: str) -> dict[str, list[Failure]]:
    """Return the errors by form. A log line or a quotation counts only if a release has its words."""
    text, raw = plain(pasted), undecorated(pasted)
    found = {}
    for form in PATTERNS:
        messages = list(dict.fromkeys(_messages(form, raw if form in (LOG, QUOTE) else text)))
        if form == QUOTE:
            messages.sort(key=lambda message: not REFUSING.search(message))
        found[form] = [Failure(error=Error("", words), form=form) for words in messages[:MAX_EACH]]
    return found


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
        message = " ".join(re.sub(r"""\\(['"])""", r"\1", message).split()).rstrip("`")
        is_message = len(message.split()) >= LEAST_WORDS and not message.startswith(FRAMES)
        if form == USAGE or is_message:
            yield redact(message)[:MAX_MESSAGE]
