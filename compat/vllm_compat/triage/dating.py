"""Say when a name came or went, and which release to install for it."""

import re
from typing import Any, NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from vllm_compat.core.ranges import as_ranges
from vllm_compat.inputs.history import History
from vllm_compat.inputs.trees import pick_wheel
from vllm_compat.runtime.index import projects
from vllm_compat.runtime.index.wheels import RemoteWheel
from . import sources
from .sentences import Text, release_ranges, sentence, title

REQUIRED = re.compile(rb"(?m)^Requires-Dist: transformers ?\(?([<>=!][^;)\r\n]*)")


class Dated(NamedTuple):
    cause: Text
    advice: Text
    affected: str
    first: str | None = None  # The first release that has the name, if that is a later one.
    last: str | None = None  # Or else the last one that had it.


def date(
    name: str, having: History[Any], release: str | None, vllm: str | None = None
) -> Dated | None:
    """Explain a name that `release` lacks and others have. An unknown release is one that lacks it.

    A newer transformers may need a newer vLLM than `vllm` with it.
    """
    lacking = [other for other in having.releases if other not in having.found]
    if not (having.found and lacking) or release in having.found:
        return None
    project, release = title(having.project), release or lacking[-1]
    affected = f"{project} {as_ranges(lacking, having.releases)}"
    first = having.first_after(release)
    if last := having.last_before(release):
        gone = next(other for other in lacking if Version(other) > Version(last))
        cause = sentence("name-is-gone", name=name, project=project, last=last, gone=gone)
        cause += sentence("name-is-back", first=first) if first else Text()
        return Dated(cause, go_back(having.project, last, vllm), affected, last=last)
    assert first is not None
    if not having.stays_from(first):
        releases = release_ranges(having.project, having.ranges)
        cause = sentence("name-is-only-in", name=name, releases=releases)
        return Dated(cause, sentence("install-one-of", releases=releases), affected, first)
    cause = sentence("name-is-newer", name=name, project=project, first=first)
    advice = sentence("upgrade", project=project, first=first)
    if having.project != "vllm" and not (vllm and was_made_for(vllm, first)):
        if fitting := next((v for v in sources.current("vllm") if was_made_for(v, first)), None):
            advice += sentence("first-made-for-it", first=fitting)
    return Dated(cause, advice, affected, first)


def go_back(project: str, version: str, vllm: str | None) -> Text:
    """Return the advice to install an earlier release, unless the report's vLLM rules it out."""
    if project == "transformers" and vllm and not _allows(vllm, [version]):
        return sentence("older-not-allowed", release=vllm, last=version)
    return sentence("install", project=title(project), version=version)


def was_made_for(vllm: str, transformers: str) -> bool:
    """Return whether the vLLM release allows that transformers, and came out after it."""
    release = sources.published("vllm").get(vllm)
    library = sources.published("transformers").get(transformers)
    if not (release and library):
        return False
    if release.uploaded and library.uploaded and release.uploaded < library.uploaded:
        return False
    later = [v for v in sources.current("transformers") if Version(v) >= Version(transformers)]
    return _allows(vllm, later)


def _allows(vllm: str, transformers: list[str]) -> bool:
    """Return whether the release's requirements take any of these."""
    wheel = RemoteWheel(pick_wheel(projects.release("vllm", vllm)))
    found = REQUIRED.search(wheel.read(next(n for n in wheel.names if n.endswith("/METADATA"))))
    return found is None or any(SpecifierSet(found[1].decode()).filter(transformers))
