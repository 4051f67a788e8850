"""Keep tokens and passwords out of what we print and store."""

from __future__ import annotations

import os
import re

HIDDEN = "<hidden>"
SECRET_NAME = re.compile(r"(?i)(^|_)(token|password|secret|api_?key)(_|$)")
# Shorter values, such as "true", are switches or would match ordinary words.
SHORTEST = 12
BY_SHAPE = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<=://)[^/@\s]{1,500}(?=@)")


def scrub(text: str) -> str:
    for name, value in os.environ.items():
        if SECRET_NAME.search(name) and len(value) >= SHORTEST and not value.startswith("/"):
            text = text.replace(value, HIDDEN)
    return BY_SHAPE.sub(HIDDEN, text)
