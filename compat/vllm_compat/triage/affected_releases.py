"""Which releases a source finding affects, and the nearest that it does not."""

from collections.abc import Iterator
from dataclasses import dataclass

from packaging.version import Version

from vllm_compat.checks.signature.judging import Checker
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
from .account import Group
from .callers import Caller
from .case import Case
from .error_messages import Misfit
from .probes import Probe
from .reading.tracebacks import Failure

NAMED = ("import", "attribute", "field", "keyword")


@dataclass(frozen=True)
class AffectedReleases:
    """The releases that have a fault, and those that do not. In the rest, something else fails first."""

    failing: list[str]
    fitting: list[str]

    def __str__(self) -> str:
        return as_ranges(self.failing, sources.current("vllm"))


def has_name(release: str, misfit: Misfit) -> bool:
    """Whether the release's source really has the name, which a `__getattr__` would only hide."""
    return misfit.kind not in NAMED or sources.spells("vllm", release, misfit.name)


def group_for(client: str, vllm: str | list[str]) -> Group:
    return {"vllm": vllm, "clients": client, "checks": ["signature"]}


def of_probe(case: Case, failure: Failure, probe: Probe, more: list[str]) -> AffectedReleases:
    """Check the one failing line on every release, which is far quicker than the whole client."""
    client = Client("probe", LocalTree({"probe.py": probe.source.encode()}), None)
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
    cells = case.attempt(group_for(caller.source, READABLE_RELEASES), keep=False)
    return AffectedReleases(
        [judged.result.vllm for judged in cells if finding.id in judged.result.findings],
        [judged.result.vllm for judged in cells if _fits(judged, finding, reported)],
    )


def _fits(cell: Judged, finding: Finding, reported: Judged) -> bool:
    """The line is fine there, and not merely beyond an import that fails."""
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
) -> Iterator[str]:
    """Yield a sentence for each way to avoid the fault, checked against the whole client."""
    release = Version(reported.result.vllm)
    verb, name = "takes" if misfit.kind == "keyword" else "has", misfit.name or misfit.owner
    is_named = finding.code != "signature.override" and misfit.kind in (*NAMED, "module")
    what = f"{verb} `{name}`" if is_named else "fits this call"
    nearest = {
        "last": [version for version in affected.fitting if Version(version) < release][-1:],
        "next": [version for version in affected.fitting if Version(version) > release][:1],
    }
    for which, versions in nearest.items():
        for version in (v for v in versions if not is_named or has_name(v, misfit)):
            (judged,) = case.attempt(group_for(caller.source, version), keep=False)
            is_whole = judged.result.status == "pass"
            but = "" if is_whole else f", though {caller.name} has other faults there"
            yield f"vLLM {version} is the {which} release that {what}{but}."
    if newer := _newer_client(case, caller, reported.result.vllm):
        yield f"{caller.project} {newer} fits vLLM {release}."
    replacement = finding.details.get("replacement")
    see = f"; see `{replacement}`" if replacement else ""
    yield f"To keep both versions, change the line{see}."


def _newer_client(case: Case, caller: Caller, release: str) -> str | None:
    """The client's first release after this vLLM came out, or else its newest."""
    if not (caller.project and caller.version):
        return None
    published, since = (
        sources.published(caller.project),
        sources.published("vllm")[release].uploaded,
    )
    later = [v for v in sources.current(caller.project) if Version(v) > Version(caller.version)]
    aware = [v for v in later if since and (date := published[v].uploaded) and date > since]
    for version in dict.fromkeys(aware[:1] + later[-1:]):
        (judged,) = case.attempt(group_for(f"{caller.project}=={version}", release), keep=False)
        if judged.result.status == "pass":
            return version
    return None
