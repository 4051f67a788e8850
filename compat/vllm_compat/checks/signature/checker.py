"""Analyse a client against each release, and turn the faults into findings."""

import concurrent.futures
import contextlib
import dataclasses
import re
import sys
import threading

from vllm_compat.checks.base import IGNORED_FIELD, UNREAD_VARIABLE
from vllm_compat.checks.fault import Fault
from vllm_compat.core import cache
from vllm_compat.core.errors import HarnessError, NoVerdict, Untested, UsageError
from vllm_compat.core.files import digest
from vllm_compat.core.results import Outcome
from vllm_compat.core.settings import Settings
from vllm_compat.inputs.clients import Client
from vllm_compat.inputs.trees import SourceTree, fetch_listing, installed_tree, release_tree
from vllm_compat.matrix.cells import Cell
from .analysis import Analysis, analyse
from .domain.faults import Break
from .reuse import forking
from .rules import request_fields, variables
from .rules.replacements import replacement
from .scripts import CLIENT_COPY, is_within_client, script_for
from .source.project import Project
from .source.release import Release

DOWNLOADS = 8
# The gaps that an index leaves when it does not answer.
FROM_INDEX = ("variables", "request-fields")
# What raises nothing in the client, and so has no reproduction.
SILENT = {variables.CODE: UNREAD_VARIABLE.name, request_fields.CODE: IGNORED_FIELD.name}
MAX_LISTED_UNDECIDED = 100
# Matches `# vllm-compat: ignore[name] reason`.
IGNORE = re.compile(r"#\s*vllm-compat:\s*ignore\b(?:\[([^\]]*)\])?[\s:,-]*(.*)")


class Checker:
    """Judges signature cells, and keeps their verdicts and the last client's analysis."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.downloaded = 0  # By this process alone.
        self._judged: set[str] = set()
        self._project: tuple[str, Project] | None = None
        # Analyses of one client share their state.
        self._lock = threading.Lock()

    def prepare(self, cells: list[Cell]) -> None:
        """Fetch and judge many releases at once. `run` reports what fails here."""

        def fetch(version: str) -> int:
            with contextlib.suppress(NoVerdict, OSError):
                return fetch_listing(version)
            return 0

        versions = {cell.environment.vllm for cell in cells if not cell.environment.python}
        with concurrent.futures.ThreadPoolExecutor(DOWNLOADS) as pool:
            self.downloaded += sum(pool.map(fetch, versions))
        by_client: dict[str, list[Cell]] = {}
        for cell in cells:
            if not cell.environment.python and not self._kept(cell):
                by_client.setdefault(cell.row, []).append(cell)
        for first, *rest in by_client.values():
            if (processes := forking.processes_for(len(rest), self.settings.jobs)) > 1:
                with contextlib.suppress(NoVerdict, OSError):
                    # The copies start from what this one finds to hold for all releases.
                    self.run(first)
                    self._judged.update(map(_key, forking.share(self.run, rest, processes)))

    def _kept(self, cell: Cell) -> Outcome | None:
        # The user's own interpreter may hold an edited vLLM under an unchanged version.
        if cell.environment.python or (self.settings.fresh and _key(cell) not in self._judged):
            return None
        kept = cache.load("verdicts", _key(cell))
        outcome = Outcome.from_json(kept) if kept else None
        return outcome if outcome and outcome.has_its_files else None

    def run(self, cell: Cell) -> Outcome:
        client, request = cell.client, cell.environment
        assert client is not None
        if kept := self._kept(cell):
            return kept
        tree = installed_tree(request.python) if request.python else release_tree(request.vllm)
        outcome = self.judge(client, request.vllm, tree)
        # The index may answer next time.
        if not (request.python or any(gap["name"] in FROM_INDEX for gap in outcome.not_covered)):
            # Replacing a file makes some file systems wait for the disk.
            if cache.load("verdicts", _key(cell)) != (verdict := dataclasses.asdict(outcome)):
                cache.store("verdicts", _key(cell), verdict)
            self._judged.add(_key(cell))
        return outcome

    def judge(self, client: Client, version: str, tree: SourceTree) -> Outcome:
        with self._lock:
            if not self._project or self._project[0] != client.fingerprint:
                self._project = client.fingerprint, _open(client)
            outcome = _judge(self._project[1], client, Release(version, tree))
            self.downloaded += tree.downloaded
        return outcome


def _open(client: Client) -> Project:
    """Return the client's project, with every file that does not parse already known."""
    project, key = Project(client.tree), f"unreadable-{digest(client.fingerprint, sys.version)}"
    project.unreadable.update(cache.kept("sources", key, project.find_unreadable))
    return project


def _key(cell: Cell) -> str:
    return digest(cell.id, cell.client and cell.client.fingerprint, cache.harness_digest())


def _judge(project: Project, client: Client, release: Release) -> Outcome:
    analysis = analyse(project, release) if project.mentioning else Analysis()
    unread = {**client.listing.unread, **project.unreadable}
    skipped = {path: f"{path} {why}" for path, why in sorted(unread.items())}
    gaps = [
        text
        for path, text in skipped.items()
        if path in client.listing.unread or project.may_hide_a_break(path)
    ] + analysis.skipped
    sent = request_fields.sent_by(project)
    if not (project.importers or analysis.faults or analysis.variables or sent or gaps):
        unread_too = "".join(f" {text}." for text in skipped.values())
        raise Untested(f"The client never imports vLLM, so there is nothing to check.{unread_too}")
    count = len(analysis.undecided)
    outcome = Outcome("pass", "No break was found" + (f"; {count} undecided." if count else "."))
    if gaps:
        more = f" (and {len(gaps) - 1} more)" * bool(gaps[1:])
        outcome = Outcome("untested", f"No break was found in what was read, but {gaps[0]}{more}.")
    for text in gaps:
        outcome.add_gap("client-source", f"{text}.")
    for path in sorted(release.unparsed):
        outcome.add_gap("release-source", f"This Python cannot parse {path}.")
    if count:
        outcome.add_gap("undecided", f"{count} of its uses of vLLM could not be decided.")
    notes = [f"{text}, and was skipped." for text in (*skipped.values(), *analysis.skipped)]
    notes += [f"{path} was left out, since {why}." for path, why in client.listing.left_out.items()]
    for fault in analysis.variables:
        try:
            message = variables.unread(fault.name, release)
        except HarnessError as stop:
            outcome.add_gap("variables", f"{fault.name} was not judged. {stop}")
            continue
        if message:
            _report(dataclasses.replace(fault, message=message), project, client, release, outcome)
    try:
        for fault in request_fields.unknown_to(release.version, project):
            _report(fault, project, client, release, outcome)
    except (HarnessError, UsageError) as stop:  # The index is away, or lacks this build.
        outcome.add_gap("request-fields", f"The fields of its requests were not judged. {stop}")
    for fault in analysis.faults:
        if _reason_to_ignore(project, fault) == "":
            place = f"{fault.file}:{fault.line}"
            notes.append(f"The ignore for {place} gives no reason, so it is void.")
        _report(fault, project, client, release, outcome)
    declared = client.declared
    outcome.details = {
        "declared": None if declared is None else str(declared),
        "is_declared": declared is not None and declared.contains(release.version, True),
        "undecided": count,
        "undecided_at": [
            f"{fault.file}:{fault.line} {fault.name}"
            for fault in analysis.undecided[:MAX_LISTED_UNDECIDED]
        ],
        "notes": notes,
    }
    return outcome


def _report(
    fault: Break, project: Project, client: Client, release: Release, outcome: Outcome
) -> None:
    message, details = fault.message, dict[str, object]()
    is_silent, ignored = fault.code in SILENT, _reason_to_ignore(project, fault)
    is_mild = is_silent and (fault.code == variables.CODE or not fault.certain)
    # Releases share a finding only if its hint holds for each.
    cause: tuple[object, ...] = client.source, fault.file, fault.line, fault.name
    cause += (message,) if fault.code == request_fields.CODE else ()
    if not is_silent and (found := replacement(fault, release)):
        details["hint"], details["replacement"], sentence = found
        message, cause = f"{message} {sentence}", (*cause, details["replacement"])
    if notebook := project.notebooks.get(fault.file):
        message += f" It is in cell {notebook.cell_at(fault.line)}."
    if fault.written_at and fault.written_at != (fault.file, fault.line):
        details["written_at"] = "{}:{}".format(*fault.written_at)
        (file, line), (first, last) = fault.written_at, fault.lines
        if file != fault.file or not first <= line <= last:
            message += f" See {details['written_at']}."
    if fault.probe["kind"] == "call":
        addresses = *fault.probe.get("through", ()), fault.probe["target"]
        details["called"] = [name for _, name in addresses]
    if fault.probe["kind"] == "import" and "name" in fault.probe:
        details["imported"] = fault.probe["name"]
    if is_within_client(fault):
        details["within_client"] = True
    if ignored:
        details["ignored"] = ignored
    script = None if is_silent else script_for(fault, release.version)
    if script and fault.probe["kind"] == "override":
        script.texts[CLIENT_COPY] = project.parsable_text(fault.probe["file"])
    finding = Fault(
        SILENT.get(fault.code, f"signature.{fault.code}"),
        cause,
        message,
        "note" if ignored else "warning" if is_mild else "error",
        "client",
        fault.name,
        error=None if is_silent else fault.error,
        script=script,
        details=details,
    ).report(outcome)
    finding.file, finding.line = fault.file, fault.line


def _reason_to_ignore(project: Project, fault: Break) -> str | None:
    """Return the reason that an ignore comment gives: "" if it gives none, and None without a comment."""
    lines, (first, last) = project.lines(fault.file), fault.lines
    candidates = lines[first - 1 : last]
    if first > 1 and lines[first - 2].lstrip().startswith("#"):
        candidates.append(lines[first - 2])
    if fault.written_at:
        path, line = fault.written_at
        candidates += project.lines(path)[line - 1 : line] if path in project.tree.names else []
    reasons = [
        found[2].strip()
        for found in map(IGNORE.search, candidates)
        if found and (found[1] is None or fault.name in re.split(r"[\s,]+", found[1]))
    ]
    return max(reasons, key=len, default=None)
