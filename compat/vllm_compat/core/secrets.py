"""Keep tokens and passwords out of what we print and store."""

import os
import re

HIDDEN = "[hidden]"
SECRET_NAME = re.compile(r"(?i)(^|_)(token|password|secret|api_?key)(_|$)")
# Shorter values, such as "true", are switches or would match ordinary words.
SHORTEST = 12
# Nothing else looks like these, so they can be taken out of any file without harm to it.
TOKEN = re.compile(
    r"(?:hf|gh[pousr])_[A-Za-z0-9]{30,}|github_pat_\w{30,}"
    r"|\b(?:(?:sk|glpat|xox[a-z])-(?:proj-|ant-api\d\d-|[\d-]+-)?[A-Za-z0-9_]{20}[\w-]*"
    r"|ms-[0-9a-f-]{36}|AKIA[A-Z0-9]{16}\b|eyJ[\w-]{10,500}\.eyJ[\w-]{10,}\.[\w-]*)"
)
NAMED_SECRET = re.compile(
    r"(?i)((?:(?<![a-z])token|api[_-]?key|access[_-]?key|secret(?:[_-]key)?|passw(?:or)?d)"
    r"""['"]? {0,3}[=:] {0,3}['"]?|--[a-z_-]{0,20}(?:token|key|password) {1,3}|Bearer {1,3})"""
    r"""[^\s'",;&)\]\[]{4,}"""
)
LOGIN = re.compile(r"(?<=://)[^\s/@]{1,500}@")


def without_tokens(text: str) -> str:
    """Hide access tokens. This is safe for whole files, such as a config that has one saved in it."""
    return TOKEN.sub(HIDDEN, text)


def scrub(text: str) -> str:
    """Hide tokens, logins and this machine's secret variables in an error message."""
    for name, value in os.environ.items():
        if SECRET_NAME.search(name) and len(value) >= SHORTEST and not value.startswith("/"):
            text = text.replace(value, HIDDEN)
    return without_tokens(LOGIN.sub("", text))


def scrub_stranger(text: str) -> str:
    """Hide whatever looks like a secret in somebody else's log."""
    return NAMED_SECRET.sub(rf"\1{HIDDEN}", without_tokens(LOGIN.sub("", text)))
