"""Take home folders and credentials out of text that will be quoted."""

import re

from vllm_compat.core.secrets import scrub_stranger

HOME = re.compile(
    r"(?:(?:/[\w.-]{1,40}){0,3}/(?:home\d?|Users)/|(?:[A-Za-z]:)?\\{1,2}Users\\{1,2})"
    r"""[^\s/\\'"]{1,80}|(?<![\w.])/root(?![\w-])"""
)


def redact(text: str) -> str:
    return HOME.sub("~", scrub_stranger(text))
