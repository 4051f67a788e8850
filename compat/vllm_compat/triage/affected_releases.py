"""Which releases a source finding affects, and the nearest that it does not."""

from collections.abc import Iterator
from dataclasses import dataclass

from packaging.version import Version

from vllm_compat.checks.signature.checker import Checker
from vllm_compat.core.errors import NoVerdict
from vllm_compat.core.ranges import as_ranges
from vllm_compat.core.results import Finding
from vllm_compat.inputs.clients import Client
from vllm_compat.inputs.trees import LocalTree
from vllm_compat.matrix.axes import READABLE_RELEASES
from vllm_compat.matrix.cells import Cell
from vllm_compat.run.session import Judged
from vllm_compat.runtime.environments.environment import Request
from . import matching, sources
from .answer import Group
from .callers import Caller
from .case import Case
from .minimal_client import MinimalClient
from .reading.misfits import Misfit
from .reading.tracebacks import Failure
from .sentences import Text, release_ranges, sentence

NAMED = ("import", "attribute", "field", "keyword")


@dataclass(frozen=True)
class AffectedReleases:
    """The releases that have a fault, and those that do not. In the rest, something else fails first."""

    failing: list[str]
    fitting: list[str]

    @property
    def text(self) -> Text:
        return release_ranges("vllm", as_ranges(self.failing, sources.current("vllm")))


def has_name(release: str, misfit: Misfit) -> bool:
    """Return whether the release's source has the name. A `__getattr__` makes any name fit."""
    return misfit.kind not in NAMED or sources.spells("vllm", release, misfit.name)


def group_for(client: str, vllm: str | list[str]) -> Group:
    return {"vllm": vllm, "clients": client, "checks": ["signature"]}


def of_minimal_client(
    case: Case, failure: Failure, line: MinimalClient, more: list[str]
) -> AffectedReleases:
    """Check the one failing line on every release, which is far quicker than the whole client."""
    client = Client("line", LocalTree({"line.py": line.source.encode()}), None)
    releases = sorted({*sources.current("vllm"), *more}, key=Version)
    cells = [Cell("signature", Request(release), client=client) for release in releases]
    checker, affected = Checker(case.settings), AffectedReleases([], [])
    checker.prepare(cells)
    for release, cell in zip(releases, cells, strict=True):
        try:
            outcome = checker.run(cell)
        except NoVerdict:
            continue
        if any(matching.is_same_misfit(failure, finding) for finding in outcome.findings):
            affected.failing.append(release)
        elif outcome.status == "pass" and not outcome.details["undecided"]:
            affected.fitting.append(release)
    return affected


def of_client(case: Case, caller: Caller, finding: Finding, reported: Judged) -> AffectedReleases:
    """Check the whole client on every release."""
    cells = case.attempt(group_for(caller.source, READABLE_RELEASES))
    return AffectedReleases(
        [judged.result.vllm for judged in cells if finding.id in judged.result.findings],
        [judged.result.vllm for judged in cells if _fits(judged, finding, reported)],
    )


def _fits(cell: Judged, finding: Finding, reported: Judged) -> bool:
    """Return whether the line is fine in this cell, and not merely behind an import that fails."""
    if cell.result.status not in ("pass", "fail") or finding.id in cell.result.findings:
        return False
    new = [other for other in cell.outcome.findings if other.id not in reported.result.findings]
    return not any(
        other.file == finding.file
        and (other.line == finding.line or other.code == "signature.import")
        for other in new
    )


def ways_out(
    case: Case,
    caller: Caller,
    misfit: Misfit,
    finding: Finding,
    reported: Judged,
    affected: AffectedReleases,
) -> Iterator[Text]:
    """Yield a sentence for each way to avoid the fault.

    Each is checked against the whole client, which takes seconds and so is left out of --no-run.
    """
    release = Version(reported.result.vllm)
    name, fits = misfit.name or misfit.owner, sentence("fits-call")
    if is_named := finding.code != "signature.override" and misfit.kind in (*NAMED, "module"):
        is_keyword = misfit.kind == "keyword"
        fits = sentence("takes-name", name=name) if is_keyword else sentence("has-name", name=name)
    earlier = [version for version in affected.fitting if Version(version) < release][-1:]
    later = [version for version in affected.fitting if Version(version) > release][:1]
    for version in (v for v in earlier + later if not is_named or has_name(v, misfit)):
        cells = case.attempt(group_for(caller.source, version)) if case.may_run else []
        is_whole = all(judged.result.status == "pass" for judged in cells)
        but = "" if is_whole else sentence("other-faults-there", client=caller.name)
        if version in earlier:
            yield sentence("last-release-that", version=version, fits=fits, but=but)
        else:
            yield sentence("next-release-that", version=version, fits=fits, but=but)
    if newer := case.may_run and _newer_client(case, caller, reported.result.vllm):
        yield sentence("client-fits", client=caller.project, version=newer, release=release)
    new = finding.details.get("replacement")
    yield sentence("change-line-to", replacement=new) if new else sentence("change-line")


def _newer_client(case: Case, caller: Caller, release: str) -> str | None:
    """Return a later client that passes: the first since this vLLM came out, or the newest."""
    if not (caller.project and caller.version):
        return None
    published = sources.published(caller.project)
    since = sources.published("vllm")[release].uploaded
    later = [v for v in sources.current(caller.project) if Version(v) > Version(caller.version)]
    aware = [v for v in later if since and (date := published[v].uploaded) and date > since]
    for version in dict.fromkeys(aware[:1] + later[-1:]):
        (judged,) = case.attempt(group_for(f"{caller.project}=={version}", release))
        if judged.result.status == "pass":
            return version
    return None
