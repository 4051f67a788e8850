"""The checks. The flags, the matrix schema, the docs' codes and the session follow this list."""

import pkgutil

from .base import Check, Wrapper

CLASSES = [
    "model.check:LoadCheck",
    "model.check:PoolingCheck",
    "project.check:TestCheck",
    "requests.check:RequestsCheck",
    "serve.check:ServeCheck",
    "server.check:ServerCheck",
    "signature.check:SignatureCheck",
    "template.check:TemplateCheck",
    "tools.check:ToolsCheck",
]
_checks: list[Check] = [pkgutil.resolve_name(f"{__package__}.{name}")() for name in CLASSES]
CHECKS = {check.name: check for check in _checks}
CODES = {code.name: code for check in _checks for code in check.codes}
# Each stands around every cell's check, the first outermost.
WRAPPERS: list[Wrapper] = [
    pkgutil.resolve_name(f"{__package__}.{name}")
    for name in ("serve.carrying:judge_as_deployed", "model.exports:judge_exported")
]
