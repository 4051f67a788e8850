"""One report under investigation, and the means to try things on its behalf."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from vllm_compat.core.results import CellResult, Finding, Outcome
from vllm_compat.core.settings import Settings
from vllm_compat.matrix.cells import Cell
from vllm_compat.matrix.tables import Origin, Table
from vllm_compat.run.output import Output
from vllm_compat.run.planning import plan
from vllm_compat.run.session import Judged
from .answer import Account, Answer, Group
from .candidate_releases import Releases
from .folder import MATRIX_FILE, Folder
from .reading.report import Report

# Judges these cells, and adds them to the output.
Judge = Callable[[list[Cell]], list[Judged]]


@dataclass
class Case:
    report: Report
    client: str | None  # The user's own choice, which unlike the report is trusted.
    may_run: bool
    settings: Settings
    folder: Folder
    output: Output
    judge: Judge
    say: Callable[[str], None]
    account: Account = field(default_factory=Account)
    groups: list[Group] = field(default_factory=list)  # The reported set-up, as it was rebuilt.
    judged: dict[str, Judged] = field(default_factory=dict)
    trouble: Exception | None = None  # What ended the investigation early.

    def __post_init__(self) -> None:
        self.releases = Releases(self.report, self.account)
        # The parts of the reported set-up that no cell has so far.
        self.left_out = list(self.report.not_rebuilt)

    def mark_rebuilt(self, part: str) -> None:
        self.left_out = [other for other in self.left_out if other != part]

    def attempt(self, group: Group) -> list[Judged]:
        """Judge a group's cells. With --no-run, only those that read source."""
        # Its paths are relative to the output folder, as they are in the matrix that is saved there.
        matrix = Table(group, Origin(self.folder.path / MATRIX_FILE))
        cells = plan([matrix], {}, self.settings)
        cells = [cell for cell in cells if self.may_run or cell.reads_source]
        if new := [cell for cell in cells if cell.id not in self.judged]:
            self.judged.update({j.result.id: j for j in self.judge(new)})
        return [self.judged[cell.id] for cell in cells if cell.id in self.judged]

    def explained(self, answer: Answer, code: str, key: object, status: str = "fail") -> Answer:
        """Record an answer from the sources for the reported set-up, if its release is known."""
        if release := self.releases.known("vllm"):
            self.record(answer, code, key, release, "the reported set-up", status)
        return answer

    def record(
        self, answer: Answer, code: str, key: object, vllm: str, row: str, status: str, **more: Any
    ) -> None:
        """Give the answer a finding and a cell. No check made them, as they rest on the report too.

        The finding's id is made of `key`, which is data from the report or the sources.
        """
        assert answer.layer
        severity, check = "error" if status == "fail" else "note", code.partition(".")[0]
        error = answer.failure and str(answer.failure.error)
        more |= {"message": answer.cause.en, "error": error}
        answer.finding = finding = Finding.of(code, key, severity, answer.layer, **more)
        result = CellResult(
            f"{check}[{row}, vllm {vllm}]", check, status, finding.message, vllm, "source", row=row
        )
        result.findings = [finding.id]
        judged = Judged(result, Outcome(status, finding.message, [finding]), None)
        self.output.add(len(self.judged), judged)
        self.judged[result.id] = judged
