"""The model classes that transformers has, read from its wheel without installing it."""

from __future__ import annotations

import re

from packaging.version import Version

from ..errors import HarnessError, UsageError, suggesting
from ..index import projects, selection
from ..index.wheels import RemoteWheel

CLASS_TABLES = "transformers/models/auto/modeling_auto.py"


def check_name(architecture: str) -> None:
    """Refuse a misspelt name at once, before gigabytes are installed for it."""
    if not architecture.isidentifier():
        raise UsageError(
            f"'arch:{architecture}' must name a class, as 'arch:Qwen2ForCausalLM' does."
        )
    known: set[str] = set()
    try:
        # Classes are dropped at major releases, so the last of the series before counts too.
        newest = Version(selection.select("transformers", ["latest"])[0])
        for spec in (str(newest), f"<{newest.major}"):
            known |= _classes(selection.select("transformers", [spec])[-1])
            if architecture in known:
                return
    except HarnessError:
        return  # Without an index, each environment answers for itself.
    raise suggesting(f"transformers has no architecture {architecture!r}", architecture, known)


def _classes(version: str) -> set[str]:
    wheel = RemoteWheel(projects.releases("transformers")[Version(version)].wheels[0])
    if CLASS_TABLES not in wheel.names:
        raise HarnessError(f"transformers {version} has no {CLASS_TABLES}.")
    return set(re.findall(r'"([A-Z]\w+)"', wheel.read(CLASS_TABLES).decode()))
