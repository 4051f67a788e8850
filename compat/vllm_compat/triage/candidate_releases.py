"""Turn the versions that a report gives, or leaves out, into published releases."""

import re
from dataclasses import dataclass
from datetime import datetime

from packaging.version import Version

from vllm_compat.core.ranges import as_ranges
from vllm_compat.inputs.history import SEARCHED, searched
from . import frame_fit, sources
from .answer import Account
from .reading.frames import Frame
from .reading.names import distribution_of
from .reading.report import Report
from .sentences import release_ranges, sentence

MAX_CANDIDATES = 3


@dataclass(frozen=True)
class Candidates:
    """Releases, likeliest first, and what they rest on: "stated", "frames" or "dates"."""

    versions: tuple[str, ...] = ()
    basis: str | None = None


class Releases:
    """The candidates for each project, worked out when they are first asked for."""

    def __init__(self, report: Report, account: Account) -> None:
        self.report, self.account = report, account
        self._found: dict[str, Candidates] = {}

    def of(self, project: str) -> Candidates:
        if project not in self._found:
            found = (
                self._stated(project)
                or self._by_frames(project)
                or self._by_other_versions(project)
            )
            self._found[project] = found or Candidates()
            if found and found.basis != "dates":
                self.account.packages.setdefault(project, found.versions[0])
        return self._found[project]

    def narrow(self, project: str, versions: list[str]) -> None:
        """Keep to these versions, unless the report states one or its frames show one."""
        usable = [version for version in sources.current(project) if version in versions]
        if usable and self.of(project).basis in (None, "dates"):
            self._found[project] = Candidates(self._by_date(project, usable), "dates")

    def known(self, project: str) -> str | None:
        """Return the release that the report states, or that its frames show."""
        found = self.of(project)
        if found.versions and found.basis != "dates":
            return found.versions[0]
        stated = (Version(v).public for v in self.report.versions.get(project, []))
        return next((v for v in stated if v in searched(project)), None)

    def runnable(self, project: str) -> str | None:
        """Return the known release, unless it is too old to be run."""
        return version if (version := self.known(project)) in sources.published(project) else None

    def settle(self, project: str, version: str) -> None:
        """Record the release on which the failure showed."""
        stated = self.report.versions.get(project, [])
        same = [spelling for spelling in stated if Version(spelling).public == version]
        self.account.packages[project] = (same or stated or [version])[0]

    def _frames(self, project: str) -> list[Frame]:
        frames = [frame for failure in self.report.failures[:1] for frame in failure.frames]
        return [f for f in frames if f.package and distribution_of(f.package) == project]

    def _stated(self, project: str) -> Candidates | None:
        stated = self.report.versions.get(project, [])
        versions = list(dict.fromkeys(v for one in stated for v in self._published(project, one)))
        if not versions:
            return None
        scored = frame_fit.scores(project, versions, self._frames(project))
        if fit := frame_fit.fitting(scored):
            return Candidates(tuple(sorted(fit, key=versions.index)), "stated")
        is_published = Version(stated[0]).public in versions
        if scored and is_published and project == "vllm":
            if others := self._fitting(project):
                releases = release_ranges(project, as_ranges(others, sources.current(project)))
                self.account.lead(
                    sentence("lines-fit-others", releases=releases, version=versions[0])
                )
        elif scored and not is_published and (placed := self._by_frames(project)):
            return placed
        versions.sort(key=lambda version: -sum(scored.get(version, [])))
        return Candidates(tuple(versions[:MAX_CANDIDATES]), "stated")

    def _published(self, project: str, spelling: str) -> list[str]:
        version = Version(Version(spelling).public)
        releases = {release.version: name for name, release in sources.published(project).items()}
        if re.fullmatch(r"0\.\d\d", spelling) and all(version > other for other in releases):
            version = Version(f"{spelling[:-1]}.{spelling[-1]}")  # People write 0.85 for 0.8.5.
        if version in releases:
            return [releases[version]]
        if project in SEARCHED and str(version) in searched(project):
            self.account.note("read", f"{project} {spelling} is too old to be run here.")
            return []
        current = sources.current(project)
        before = [name for name in current if Version(name) < version][-1:]
        after = [name for name in current if Version(name) > version][:1]
        if version.is_prerelease and before:
            around = " and ".join(before + after)
            self.account.note("inferred", f"{project} {spelling} is not published; tried {around}.")
            return before + after
        self.account.ask(sentence("ask-unpublished", project=project, version=spelling))
        return []

    def _fitting(self, project: str) -> list[str]:
        """Return the current releases that the traceback's frames fit best."""
        if not (frames := self._frames(project)):
            return []
        return frame_fit.fitting(frame_fit.scores(project, sources.current(project), frames))

    def _by_frames(self, project: str) -> Candidates | None:
        if not (fit := self._fitting(project)):
            return None
        # A post-release that fits as well as its release differs from it elsewhere.
        distinct = [
            v for v in fit if v == Version(v).base_version or Version(v).base_version not in fit
        ]
        versions = self._by_date(project, distinct)
        self.account.note(
            "inferred",
            f"{project} {versions[0]}: the traceback's files, lines and functions fit "
            f"{as_ranges(fit, sources.current(project))}.",
        )
        return Candidates(versions, "frames")

    def _by_other_versions(self, project: str) -> Candidates | None:
        moment = self._earliest_date(project)
        if moment is None or not (current := sources.current(project)):
            return None
        versions = self._by_date(project, current)
        self.account.note(
            "inferred",
            f"{project} {', '.join(versions)}: the releases nearest to {moment:%Y-%m-%d}, when the "
            "newest of the other versions came out.",
        )
        return Candidates(versions, "dates")

    def _earliest_date(self, project: str) -> datetime | None:
        """Return when the newest of the other packages came out, as the environment is no older."""
        known = {other: versions[0] for other, versions in self.report.versions.items()}
        if project != "vllm" and self._frames("vllm") and self.of("vllm").basis == "frames":
            known["vllm"] = self.of("vllm").versions[0]
        dates = [
            release.uploaded
            for other, version in known.items()
            if other != project
            if (release := sources.published(other).get(Version(version).base_version))
        ]
        return max(filter(None, dates), default=None)

    def _by_date(self, project: str, versions: list[str]) -> tuple[str, ...]:
        """Return the likeliest: the newest that was out by then, the next, and the one before."""
        moment, releases = self._earliest_date(project), sources.published(project)
        dates = [releases[version].uploaded for version in versions]
        out = [i for i, date in enumerate(dates) if not (moment and date and date > moment)]
        newest = max(out, default=0)
        order = sorted(range(len(versions)), key=lambda i: (abs(i - newest), i < newest))
        return tuple(versions[index] for index in order[:MAX_CANDIDATES])
