"""Advice to move to another release, and whether a vLLM release goes with a transformers."""

import re
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from vllm_compat.inputs.history import History
from vllm_compat.inputs.trees import pick_wheel
from vllm_compat.runtime.index.wheels import RemoteWheel
from . import sources
from .sentences import Text, release_ranges, sentence, title

REQUIRED = re.compile(rb"(?m)^Requires-Dist: transformers ?\(?([<>=!][^;)\r\n]*)")


def was_made_for(vllm: str, transformers: str) -> bool:
    """Return whether the vLLM release allows that transformers, and came out after it."""
    release = sources.published("vllm").get(vllm)
    library = sources.published("transformers").get(transformers)
    if not (release and library):
        return False
    if release.uploaded and library.uploaded and release.uploaded < library.uploaded:
        return False
    wheel = RemoteWheel(pick_wheel(release))
    metadata = next(name for name in wheel.names if name.endswith("/METADATA"))
    found = REQUIRED.search(wheel.read(metadata))
    later = [v for v in sources.current("transformers") if Version(v) >= Version(transformers)]
    return found is None or any(SpecifierSet(found[1].decode()).filter(later))


def for_newer_name(
    name: str, having: History[Any], first: str, vllm: str | None = None
) -> tuple[Text, Text]:
    """Return the cause and the advice for a name that came with the release `first`.

    A newer transformers may need a newer vLLM than `vllm` with it.
    """
    if not having.stays_from(first):
        return for_passing_name(name, having)
    project = title(having.project)
    cause = sentence("name-is-newer", name=name, project=project, first=first)
    advice = sentence("upgrade", project=project, first=first)
    if having.project != "vllm" and not (vllm and was_made_for(vllm, first)):
        if fitting := next((v for v in sources.current("vllm") if was_made_for(v, first)), None):
            advice += sentence("first-made-for-it", first=fitting)
    return cause, advice


def for_passing_name(name: str, having: History[Any]) -> tuple[Text, Text]:
    """Return the cause and the advice for a name that came and went, where "or later" is wrong."""
    releases = release_ranges(having.project, having.ranges)
    cause = sentence("name-is-only-in", name=name, releases=releases)
    return cause, sentence("install-one-of", releases=releases)
