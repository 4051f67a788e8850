"""Take home folders and credentials out of text that will be quoted."""

from __future__ import annotations

import re

HIDDEN = "[hidden]"
HOME = re.compile(
    r"(?:(?:/[\w.-]{1,40}){0,3}/(?:home\d?|Users)/|(?:[A-Za-z]:)?\\{1,2}Users\\{1,2})"
    r"""[^\s/\\'"]{1,80}|(?<![\w.])/root(?![\w-])"""
)
TOKEN = re.compile(
    r"(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{16,}|gh[pousr]_\w{16,}|github_pat_\w{16,}"
    r"|(?:sk|ms|glpat|xox[a-z])-[\w-]{16,}|AKIA[A-Z0-9]{16}|eyJ[\w.-]{30,})"
)
NAMED_SECRET = re.compile(
    r"(?i)((?:(?<![a-z])token|api[_-]?key|access[_-]?key|secret(?:[_-]key)?|passw(?:or)?d)"
    r"""['"]? {0,3}[=:] {0,3}['"]?|--[a-z_-]{0,20}(?:token|key|password) {1,3}|Bearer {1,3})"""
    r"""[^\s'",;&)\]\[]{4,}"""
)
LOGIN = re.compile(r"(?<=://)[^\s/@]{1,300}@")


def redact(text: str) -> str:
    text = NAMED_SECRET.sub(rf"\1{HIDDEN}", TOKEN.sub(HIDDEN, LOGIN.sub("", text)))
    return HOME.sub("~", text)
