"""Turn what a user writes for a version (`0.8.5`, a range, `latest`, a build) into releases."""

from collections.abc import Iterable

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from vllm_compat.core.errors import HarnessError, UsageError, suggesting
from . import projects
from .builds.finding import NIGHTLY, find_build

KEYWORDS = ("latest", "minors", "all")
MAX_SPEC = 1000


def select(project: str, specs: Iterable[str]) -> list[str]:
    """Return the versions that any of `specs` names, oldest first. Only releases with wheels count.

    A build of vLLM is returned as its label.
    """
    published = {v: r for v, r in projects.releases(project).items() if r.wheels}
    if not published:
        raise HarnessError(f"The package index has no wheels of {project}.")
    chosen: dict[Version, str] = {}
    for spec in specs:
        if len(spec) > MAX_SPEC:
            raise UsageError(f"A {project} release or range has at most {MAX_SPEC} characters.")
        if project == "vllm" and (label := find_build(spec)):
            chosen[Version(label)] = label
        else:
            found = _select_one(project, spec, published)
            chosen |= {version: str(published[version].version) for version in found}
    return [chosen[version] for version in sorted(chosen)]


def release_before(project: str, version: str) -> str | None:
    """Return the release that an installer would take for a range that ends below `version`."""
    current, wanted = _current(projects.releases(project)), Version(version)
    return next((str(other) for other in reversed(current) if other < wanted), None)


def _current(releases: dict[Version, projects.Release]) -> list[Version]:
    return [v for v, r in releases.items() if r.wheels and not (r.yanked or v.is_prerelease)]


def _select_one(
    project: str, spec: str, published: dict[Version, projects.Release]
) -> list[Version]:
    text = spec.strip().lower()
    current = _current(published)
    if not current and text in KEYWORDS:
        raise UsageError(f"Every {project} release is yanked or a pre-release; name one exactly.")
    if text == "all":
        return current
    if text == "latest":
        return current[-1:]
    if text == "minors":
        return list({version.release[:2]: version for version in current}.values())
    try:
        exact = Version(text)
    except InvalidVersion:
        return _select_range(project, spec, current)
    if exact not in published:
        closest = str(min(current or published, key=lambda other: _distance(exact, other)))
        raise UsageError(f"There is no {project} release {spec!r}; the nearest is {closest!r}.")
    return [exact]


def _select_range(project: str, spec: str, current: list[Version]) -> list[Version]:
    text = spec.strip()
    try:
        allowed = SpecifierSet(f"=={text}" if text.endswith(".*") and text[0].isdigit() else text)
    except InvalidSpecifier:
        allowed = SpecifierSet()
    if not len(allowed):
        problem = f"{spec!r} is not a {project} release, a range, or one of {', '.join(KEYWORDS)}"
        builds = [NIGHTLY] if project == "vllm" else []
        raise suggesting(problem, spec, [*KEYWORDS, *builds, *map(str, current)])
    if matching := list(allowed.filter(current)):
        return matching
    span = f"; releases run from {current[0]} to {current[-1]}" if current else ""
    raise UsageError(f"No {project} release matches {spec!r}{span}.")


def _distance(wanted: Version, other: Version) -> tuple[int, ...]:
    ours, theirs = ((*version.release, 0, 0)[:3] for version in (wanted, other))
    shared = next((part for part in range(3) if ours[part] != theirs[part]), 3)
    gap = abs(ours[shared] - theirs[shared]) if shared < 3 else 0
    # Among equals, the later patch release is the likelier wish.
    return (-shared, gap, -theirs[1], -theirs[2], other.is_postrelease)
